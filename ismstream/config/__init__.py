"""A project's configuration: ismstream.yaml and one topic config for each service."""
