"""The gRPC service `Models`, which exposes the model store."""

import asyncio
from collections.abc import AsyncIterator
from typing import Final

from google.protobuf.struct_pb2 import Struct

from rangeline.protos.v1 import models_pb2 as pb
from rangeline.services.api.conversions import convert_to_message
from rangeline.services.runtime.handlers import Context
from rangeline.shared.models import ModelStore, StoredModel
from rangeline.shared.models.recognizer import validate_model

_CHUNK_BYTES: Final = 1 << 20


class ModelsServicer:
    def __init__(self, store: ModelStore) -> None:
        self._store = store

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        models = await asyncio.to_thread(self._store.list_models)
        return pb.ListModelsResponse(models=map(self._encode_model, models))

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        model = self._store.open_model(request.model)
        manifest = convert_to_message(model.manifest, Struct)
        return pb.GetModelResponse(model=self._encode_model(model), manifest=manifest)

    async def DownloadModel(
        self, request: pb.DownloadModelRequest, context: Context
    ) -> AsyncIterator[pb.DownloadModelResponse]:
        model = self._store.open_model(request.model)
        for file in model.files:
            data = await asyncio.to_thread(model.read_file, file)
            for start in range(0, len(data) or 1, _CHUNK_BYTES):
                yield pb.DownloadModelResponse(file=file, data=data[start : start + _CHUNK_BYTES])

    async def PromoteModel(
        self, request: pb.PromoteModelRequest, context: Context
    ) -> pb.PromoteModelResponse:
        model = await asyncio.to_thread(
            self._store.promote_model, request.model, validate_model, force=request.force
        )
        return pb.PromoteModelResponse(model=self._encode_model(model))

    def _encode_model(self, model: StoredModel) -> pb.Model:
        return convert_to_message(self._store.summarize_model(model), pb.Model)
