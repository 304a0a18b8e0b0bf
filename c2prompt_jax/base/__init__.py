"""What every other folder uses: arrays, seeds, errors, settings, text, files and terminal output."""
