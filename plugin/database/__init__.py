"""The database: tables, transactions and the audit chain."""
