"""Results as a spreadsheet, and gold answers from one."""
