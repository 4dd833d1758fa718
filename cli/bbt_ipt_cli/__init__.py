"""The `bbt-ipt` command. It parses, calls the library and prints; heavy imports wait for a command."""
