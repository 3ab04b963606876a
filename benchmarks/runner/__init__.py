"""What all suites share: processes, rounds, results, targets, tables and plots."""
