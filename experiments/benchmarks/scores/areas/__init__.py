"""The scoreboard's rows, one area a file. Every file here is found by itself."""
