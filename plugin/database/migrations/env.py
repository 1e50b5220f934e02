"""Alembic's entry point, which migrates the connection from `build_migration_config`."""

from alembic import context

from plugin.database.tables import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
