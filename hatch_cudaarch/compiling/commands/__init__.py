"""Work out the compiler and linker commands, and the files that they read. Nothing is compiled here."""
