"""Look at a table, and repair it. The commands, the page and the admin all come here."""
