"""Runs each attempt as a Kubernetes Job."""

from nightrig.runtime.kubernetes.jobs import KubernetesRuntime

__all__ = ["KubernetesRuntime"]
