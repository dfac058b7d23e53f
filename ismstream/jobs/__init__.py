"""Batch jobs: their requests, their steps, direct file transfer and the agent."""
