"""What a built file holds, and which machines it covers. Nothing here loads, runs or unpacks the file."""
