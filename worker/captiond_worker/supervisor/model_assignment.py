"""Selects the models that this machine's workers load in addition to the default model."""

from collections.abc import Collection

from captiond_core import model_registry
from captiond_core.backends import Backends
from captiond_core.jobs import caption_stage
from captiond_core.workers.registry import WorkerRegistry


def get_registered_models(backends: Backends) -> dict[str, int | None]:
    """Return each registered model's `mtime_ns`, which changes when it is registered again."""
    store = model_registry.open_registered_models(backends.settings)
    return {name: store.get_mtime_ns(name) for name in store.read_entries()}


def find_unserved_models(backends: Backends, *, loaded_models: Collection[str]) -> set[str]:
    """Return locally available models that jobs need and no other supervisor's worker serves.

    Such jobs remain after `settings.model` changes. Their models are never downloaded.
    """
    settings = backends.settings
    with backends.begin_read() as tx:
        required_models = caption_stage.get_active_models(tx) - {settings.model}
        if not required_models:
            return set()
        served_models = {worker.model for worker in WorkerRegistry(tx).get_live_workers("model")}
        return {
            model
            for model in required_models
            if model_registry.is_available_locally(model, settings)
            and (
                model in loaded_models
                or (model not in served_models and caption_stage.has_ready_items(tx, model))
            )
        }
