"""The console's HTML pages. They load no resource from another host."""
