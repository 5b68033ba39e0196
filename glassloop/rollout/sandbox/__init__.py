"""Runs model-written Python without access to the user's files and network."""

from glassloop.rollout.sandbox.runner import Sandbox as Sandbox
