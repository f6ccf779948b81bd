"""Third-party clients: Triton's, over the Open Inference Protocol, and grpcurl."""

import base64
import json
import subprocess

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc

from rangeline.services.cli.launcher.programs import find_program


@pytest.fixture(scope="module")
def triton_client(stack):
    with triton.InferenceServerClient(stack.get_address("inference")) as triton_client:
        yield triton_client


def stack_iq(chips):
    return np.stack([np.real(chips), np.imag(chips)], axis=-1)


def infer_array(triton_client, model, values, name="chip", **options):
    tensor = triton.InferInput(name, values.shape, triton.np_to_triton_dtype(values.dtype))
    return triton_client.infer(model, [tensor.set_data_from_numpy(values)], **options)


def test_health_and_metadata(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.get_server_metadata().name == "rangeline"
    assert triton_client.is_model_ready("rlat", "1")
    assert not triton_client.is_model_ready("rlat", "9")
    for model, shape in ("looks", [-1, -1, -1, 2]), ("sarnet", [-1, -1, -1]):
        metadata = triton_client.get_model_metadata(model)
        inputs = [(tensor.name, tensor.datatype, tensor.shape) for tensor in metadata.inputs]
        assert inputs == [("chip", "FP32", shape)]
        assert [tensor.name for tensor in metadata.outputs] == [
            "probabilities",
            "label",
            "classes",
            "in_distribution_score",
        ]


@pytest.mark.parametrize(("model", "encode"), [("both", stack_iq), ("sarnet", np.abs)])
def test_each_row_matches_the_native_api(triton_client, client, pixels, model, encode):
    chips = pixels[::12]
    response = infer_array(triton_client, model, encode(chips), request_id="request-1")
    native_predictions = list(client.recognize_many(chips, model=model))
    assert response.get_response().id == "request-1"
    assert [name.decode() for name in response.as_numpy("classes")] == [
        *native_predictions[0].probabilities
    ]
    assert [name.decode() or None for name in response.as_numpy("label")] == [
        prediction.label for prediction in native_predictions
    ]
    expected = [[*prediction.probabilities.values()] for prediction in native_predictions]
    np.testing.assert_allclose(response.as_numpy("probabilities"), expected, atol=1e-5)
    expected_scores = [prediction.in_distribution_score for prediction in native_predictions]
    np.testing.assert_allclose(
        response.as_numpy("in_distribution_score"), expected_scores, atol=1e-3
    )


def test_threshold_parameter_selects_the_labelled_rows(triton_client, pixels):
    values = stack_iq(pixels[:6])
    scores = infer_array(triton_client, "rlat", values).as_numpy("in_distribution_score")
    for threshold in float(np.median(scores)), -1000, 1000:
        response = infer_array(triton_client, "rlat", values, parameters={"threshold": threshold})
        assert [*map(bool, response.as_numpy("label"))] == list(scores >= threshold)


def test_score_of_an_uncalibrated_model_is_nan(triton_client, pixels):
    response = infer_array(triton_client, "looks", stack_iq(pixels[:2]))
    assert np.isnan(response.as_numpy("in_distribution_score")).tolist() == [True, True]


def test_typed_contents_parameters_and_selected_outputs(stack, triton_client, pixels):
    amplitude = np.abs(pixels[:2])
    expected = infer_array(triton_client, "sarnet", amplitude).as_numpy("probabilities")
    request = service_pb2.ModelInferRequest(model_name="sarnet", model_version="1")
    request.parameters["scaling"].string_param = "power"
    request.outputs.add(name="probabilities")
    tensor = request.inputs.add(name="chip", datatype="FP32", shape=amplitude.shape)
    tensor.contents.fp32_contents.extend(np.square(amplitude).ravel())
    with grpc.insecure_channel(stack.get_address("inference")) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        [raw] = call(request).raw_output_contents
        np.testing.assert_allclose(np.frombuffer(raw, "<f4"), expected.ravel(), atol=1e-4)
        request.raw_input_contents.append(amplitude.tobytes())
        with pytest.raises(grpc.RpcError, match="values once"):
            call(request)


def test_invalid_requests_report_the_cause(triton_client, pixels):
    valid_values = stack_iq(pixels[:3])
    values_with_nan = valid_values.copy()
    values_with_nan[1, 3, 3] = np.nan
    for model, values, options, cause in [
        ("rlat", values_with_nan, {}, r"INVALID_ARGUMENT.*chip\[1\].*NaN"),
        ("rlat", valid_values[..., :1], {}, "INVALID_ARGUMENT.*batch, rows, columns, 2"),
        ("rlat", valid_values.astype(np.float64), {}, "INVALID_ARGUMENT.*FP32"),
        ("rlat", valid_values, {"name": "image"}, "INVALID_ARGUMENT.*named 'chip'"),
        ("looks", np.abs(pixels[:1]), {}, "INVALID_ARGUMENT.*trained on complex"),
        (
            "rlat",
            valid_values,
            {"outputs": [triton.InferRequestedOutput("labels")]},
            "mean 'label'",
        ),
        ("rlta", valid_values, {}, "NOT_FOUND.*mean 'rlat'"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=cause):
            infer_array(triton_client, model, values, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_id": 7, "sequence_start": True}, "'sequence_id' = 7 is not supported.*Submit"),
        ({"sequence_id": "track"}, "'sequence_id' = 'track' is not supported"),
        ({"priority": 1}, "'priority' = 1 is not supported"),
        ({"timeout": -1}, "'timeout' is -1"),
        (
            {"outputs": [triton.InferRequestedOutput("probabilities", class_count=2)]},
            "output 'probabilities': parameter 'classification' = 2 .*class_count",
        ),
        ({"parameters": {"scalling": "power"}}, "'scalling'.*Did you mean 'scaling'"),
        ({"parameters": {"window": "0,0,32,32"}}, "'window' = '0,0,32,32' is not supported"),
        ({"parameters": {"radar": 1}}, "'radar' must be a string, not 1"),
        ({"parameters": {"threshold": "0.5"}}, "'threshold' must be a number, not '0.5'"),
        ({"parameters": {"threshold": True}}, "'threshold' must be a number, not True"),
        ({"parameters": {"threshold": float("nan")}}, "`threshold` is NaN"),
    ],
)
def test_unsupported_parameters_are_rejected(triton_client, pixels, options, message):
    with pytest.raises(triton.InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        infer_array(triton_client, "rlat", stack_iq(pixels[:1]), **options)


def test_shared_memory_is_rejected(triton_client, pixels):
    values = stack_iq(pixels[:1])
    output = triton.InferRequestedOutput("label")
    output.set_shared_memory("region", 64)
    with pytest.raises(triton.InferenceServerException, match=r"output 'label'.*shared_memory"):
        infer_array(triton_client, "rlat", values, outputs=[output])
    tensor = triton.InferInput("chip", values.shape, "FP32")
    tensor.set_shared_memory("region", values.nbytes)
    with pytest.raises(triton.InferenceServerException, match=r"input 'chip'.*shared_memory"):
        triton_client.infer("rlat", [tensor])


def test_input_fields_are_validated_and_default_parameters_accepted(stack, pixels):
    values = stack_iq(pixels[:1])
    request = service_pb2.ModelInferRequest(
        model_name="rlat", raw_input_contents=[values.tobytes()]
    )
    request.parameters["sequence_id"].int64_param = 0
    request.parameters["sequence_start"].bool_param = False
    tensor = request.inputs.add(name="chip", datatype="FP32", shape=values.shape)
    tensor.parameters["binary_data_size"].int64_param = values.nbytes
    with grpc.insecure_channel(stack.get_address("inference")) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        assert len(call(request).raw_output_contents) == 4
        tensor.parameters["binary_data_size"].int64_param = 4
        with pytest.raises(grpc.RpcError, match="'binary_data_size' is 4, but"):
            call(request)
        tensor.contents.fp64_contents.append(1)
        with pytest.raises(grpc.RpcError, match="values once"):
            call(request)
        tensor.parameters["scaling"].string_param = "power"
        with pytest.raises(grpc.RpcError, match="Set it on the request"):
            call(request)


def test_timeout_parameter_is_enforced(triton_client, pixels):
    values = stack_iq([pixels[0]] * 200)
    with pytest.raises(triton.InferenceServerException, match=r"UNAVAILABLE.*'timeout' of 1e-06 s"):
        infer_array(triton_client, "rlat", values, timeout=1)
    assert (
        len(infer_array(triton_client, "rlat", values, timeout=60_000_000).as_numpy("label")) == 200
    )


def test_grpcurl_sends_a_frame_and_reads_its_result_by_reflection(stack, files, track):
    def call_grpcurl(service, method, request):
        command = [find_program("grpcurl", "grpcurl"), "-plaintext", "-d", "@"]
        command += [stack.get_address(service), f"rangeline.v1.{service.title()}/{method}"]
        return json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))

    chip = {"file": {"data": base64.b64encode(files[0].read_bytes()).decode()}}
    frame = {"track": track, "id": "1", "model": "rlat", "chip": chip}
    assert call_grpcurl("ingest", "Submit", {"frame": frame})["receipt"]["track"] == track
    result = call_grpcurl("inference", "GetResult", {"track": track, "frame": "1"})["result"]
    direct = call_grpcurl("inference", "Recognize", {"model": "rlat", "chips": [chip]})
    assert result["recognition"]["probabilities"] == pytest.approx(
        direct["recognition"]["probabilities"], abs=1e-5
    )
