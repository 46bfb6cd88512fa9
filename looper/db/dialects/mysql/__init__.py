"""MariaDB and MySQL, on InnoDB."""
