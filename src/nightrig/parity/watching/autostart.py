"""Importing this module starts the watcher. The agent imports it in every process, after the backend."""

from nightrig.parity.watching.watcher import start

start()
