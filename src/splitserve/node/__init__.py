"""The node process. Its role is only the policy that its scheduler runs."""
