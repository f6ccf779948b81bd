"""`Client.models`: the client of the server's model store."""

import builtins
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import grpc

from rangeline.protos.v1 import models_pb2 as pb
from rangeline.protos.v1.models_pb2_grpc import ModelsStub
from rangeline.services.api.conversions import convert_to_record, to_plain_values
from rangeline.services.api.status_codes import MAX_MESSAGE_BYTES
from rangeline.services.client.connection import Connection
from rangeline.shared.files import replace_atomically
from rangeline.shared.results import ModelSummary


class ModelsClient:
    """A `model` parameter is NAME@VERSION, or NAME for the live version."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = ModelsStub(connection.channel)

    def list(self) -> builtins.list[ModelSummary]:
        """Return a summary of each model version in the store."""
        response = self._connection.call(self._stub.ListModels, pb.ListModelsRequest())
        return [convert_to_record(model, ModelSummary) for model in response.models]

    def show(self, model: str) -> dict[str, Any]:
        """Return the version's summary and manifest, merged into a dict of built-in types."""
        response = self._connection.call(self._stub.GetModel, pb.GetModelRequest(model=model))
        return (
            {"live": False} | to_plain_values(response.model) | to_plain_values(response.manifest)
        )

    def promote(self, model: str, *, force: bool = False) -> ModelSummary:
        """Make a version live. NAME alone means its newest version.

        Without `force`, a version that lacks classes of the live one raises `ConflictError`.
        """
        request = pb.PromoteModelRequest(model=model, force=force)
        response = self._connection.call(self._stub.PromoteModel, request)
        return convert_to_record(response.model, ModelSummary)

    def download(self, model: str, folder: str | os.PathLike[str]) -> builtins.list[Path]:
        """Write the version's graph, weights and manifest into `folder`.

        No file is created or replaced until all have been received.
        """
        request = pb.DownloadModelRequest(model=model)
        # On a slow link, the default channel's keepalive ping times out behind the queued data.
        stub = ModelsStub(self._connection.get_channel(MAX_MESSAGE_BYTES))
        files: dict[Path, BinaryIO] = {}
        with ExitStack() as stack:
            try:
                for chunk in stub.DownloadModel(request, metadata=self._connection.metadata):
                    if (path := Path(folder, Path(chunk.file).name)) not in files:
                        temporary_path = stack.enter_context(replace_atomically(path))
                        files[path] = stack.enter_context(temporary_path.open("wb"))
                    files[path].write(chunk.data)
                    files[path].flush()  # a full disk must fail before the first rename
            except grpc.RpcError as rpc_error:
                raise self._connection.convert_rpc_error(rpc_error) from None
        return [*files]
