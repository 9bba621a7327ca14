"""The `splitserve` command. Heavy modules are imported only by the subcommand that needs them."""
