"""Batch jobs: their requests, their course, direct file transfer and the agent."""
