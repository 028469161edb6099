"""What the comparisons with other engines share: their files, their drivers and the rounds."""
