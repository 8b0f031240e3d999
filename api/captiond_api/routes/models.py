"""The models that workers serve."""

from fastapi import APIRouter

from captiond_api.dependencies import UseBackends
from captiond_core.schemas.models import ModelList
from captiond_core.workers.registry import WorkerRegistry

router = APIRouter(prefix="/v1", tags=["models"])


@router.get("/models")
def list_models(backends: UseBackends) -> ModelList:
    """List the default model and every model that a worker has served in the last week."""
    default_model = backends.settings.model
    with backends.begin_read() as tx:
        registry = WorkerRegistry(tx)
    model_names = registry.get_model_names(default_model)
    return ModelList(
        models=[registry.describe_model(name, default_model=default_model) for name in model_names]
    )
