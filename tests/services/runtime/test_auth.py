"""Tokens, TLS and secrets."""

import subprocess
from contextlib import ExitStack

import grpc
import msgspec
import psutil
import pytest
import trustme
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from rangeline import Frame
from rangeline.shared.errors import AccessError, ForbiddenError, UnavailableError
from rangeline.shared.settings import SERVICES
from support.harness import create_client, run_cli, run_service

OPERATOR_TOKEN, SENDER_TOKEN = "operator-0123456789abcdef", "sender-0123456789abcdef"


def list_methods(address, metadata):
    """Return the descriptor of every method that the server's reflection lists."""

    class MetadataInterceptor(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            return continuation(details._replace(metadata=metadata), requests)

    with grpc.insecure_channel(address) as channel:
        database = ProtoReflectionDescriptorDatabase(
            grpc.intercept_channel(channel, MetadataInterceptor())
        )
        pool = DescriptorPool(database)
        return [m for name in database.get_services() for m in pool.FindServiceByName(name).methods]


def get_call_status(address, method, token):
    """Call `method` with an empty request and `token`, and return the status code's name."""
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address) as channel:
        call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        try:
            next(call(iter([b""]), metadata=metadata, timeout=30), None)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_each_method_requires_its_role(settings, pixels):
    settings = msgspec.structs.replace(
        settings, token=OPERATOR_TOKEN, sender_token=SENDER_TOKEN, log_level="debug"
    )
    log = settings.home_directory / "log"
    with ExitStack() as cleanup:
        file = cleanup.enter_context(log.open("w"))
        servers = [
            cleanup.enter_context(
                run_service(name, settings, stdout=file, stderr=subprocess.STDOUT)
            )
            for name in SERVICES
        ]
        public_methods, sender_methods = set(), set()
        for address in map(settings.get_address, SERVICES):
            for method in list_methods(address, [("authorization", f"Bearer {OPERATOR_TOKEN}")]):
                if method.containing_service.name == "Health":
                    continue
                statuses = {
                    get_call_status(address, method, token) for token in (None, SENDER_TOKEN[:-1])
                }
                if statuses != {"UNAUTHENTICATED"}:
                    public_methods.add(method.name)
                elif get_call_status(address, method, SENDER_TOKEN) != "PERMISSION_DENIED":
                    sender_methods.add(method.name)
        assert public_methods == {"ServerLive", "ServerReady"}
        assert sender_methods == {
            *("Submit", "SubmitStream", "EndTrack", "Recognize", "RecognizeStream", "Watch"),
            *("GetResult", "ListModels", "GetModel", "ServerReflectionInfo"),
            *("ServerMetadata", "ModelReady", "ModelMetadata", "ModelInfer"),
        }

        with create_client(settings, token=SENDER_TOKEN) as sender:
            assert [r.chips for r in sender.stream([Frame(pixels[0], "t", "rlat")])] == [1]
            with pytest.raises(ForbiddenError):
                sender.models.promote("rlat")
        with (
            create_client(settings) as anonymous_client,
            pytest.raises(AccessError, match="RANGELINE_TOKEN"),
        ):
            anonymous_client.recognize(pixels[0], model="rlat")
        commands = [" ".join(psutil.Process(server.pid).cmdline()) for server in servers]
    secrets = OPERATOR_TOKEN, SENDER_TOKEN[:-1], settings.redis_url.partition("@")[0]
    assert not [s for s in secrets for text in (log.read_text(), *commands) if s in text]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"host": "0.0.0.0"}, "needs RANGELINE_TOKEN"), ({"token": "short"}, "16 characters")],
)
def test_server_with_unsafe_settings_does_not_start(settings, changes, cause):
    completed = run_cli(msgspec.structs.replace(settings, **changes), "serve", "ingest")
    assert completed.returncode == 1
    assert cause in completed.stderr


def test_tls_server_accepts_only_tls_clients(settings, pixels, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert(settings.host)
    chain, key = tmp_path / "chain.pem", tmp_path / "key.pem"
    chain.write_bytes(certificate.cert_chain_pems[0].bytes() + authority.cert_pem.bytes())
    certificate.private_key_pem.write_to_path(key)
    settings = msgspec.structs.replace(settings, tls_certificate=str(chain), tls_key=str(key))
    with run_service("inference", settings):
        with create_client(settings, tls_certificate=str(chain)) as tls_client:
            assert tls_client.recognize(pixels[0], model="rlat").chips == 1
        with (
            create_client(settings, timeout_s=1) as plaintext_client,
            pytest.raises(UnavailableError),
        ):
            plaintext_client.recognize(pixels[0], model="rlat")
