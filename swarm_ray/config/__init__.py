"""Reads user input: task files, other tools' plans, and settings."""

from typing import TYPE_CHECKING

from swarm_ray.utils.module_discovery import create_export_loader

if TYPE_CHECKING:
    from swarm_ray.config.consent import has_consent, record_consent
    from swarm_ray.config.data_files import read_data_file
    from swarm_ray.config.plan_repair import PlanRepairResult, repair_plan
    from swarm_ray.config.plans import PlanFile, build_task_file_schema, load_plan
    from swarm_ray.config.settings import load_settings, trust_workspace
else:
    __getattr__ = create_export_loader(__name__)

__all__ = [
    "PlanFile",
    "PlanRepairResult",
    "build_task_file_schema",
    "has_consent",
    "load_plan",
    "load_settings",
    "read_data_file",
    "record_consent",
    "repair_plan",
    "trust_workspace",
]
