"""What every package uses: errors, logging, folders and child processes."""
