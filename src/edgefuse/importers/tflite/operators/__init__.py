"""One module for each family of operators. The registry loads every module here."""
