"""Goodput when unary calls arrive at five times capacity and ignore retry hints.

python benchmarks/overload.py MODEL --data DIR
"""

import itertools
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import grpc
import typer
from benchmark_stack import run_benchmark_stack
from loads import create_unary_sender

from rangeline import Frame
from rangeline.protos.v1 import inference_pb2, ingest_pb2
from rangeline.services.cli.output.console import print_table
from rangeline.services.client.frames import write_frame, write_target
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.streams.keys import RESULTS
from rangeline.shared.read_options import DEFAULT_READING
from rangeline.training.data import load_dataset

DEADLINE_S = 1.0


def send_open_loop(method, requests, rate_per_s, seconds):
    """Call `method` at a fixed rate. Return the counts by status code, and the number sent."""
    status_counts, started_s, sent_count = Counter(), time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - started_s) < seconds:
        time.sleep(max(sent_count / rate_per_s - elapsed_s, 0))
        call = method.future(next(requests), timeout=DEADLINE_S)
        call.add_done_callback(lambda done: status_counts.update([done.code().name]))
        sent_count += 1
    return status_counts, sent_count


def main(
    model: str,
    data: Annotated[Path, typer.Option(help="A directory of labelled chips.")],
    seconds: float = 8.0,
):
    chip = load_dataset(data).examples[0].chip.pixels
    write_target(chip, model, DEFAULT_READING, direct := inference_pb2.RecognizeRequest())

    def generate_frames():
        request = ingest_pb2.SubmitRequest()
        write_frame(Frame(chip, "t", model), request.frame)
        for number in itertools.count():
            request.frame.id = str(number)
            yield request.SerializeToString()

    rows = []
    with run_benchmark_stack(max_backlog=200) as stack:
        redis = connect_redis(stack.settings)
        for service, name, requests in [
            ("inference", "Recognize", itertools.repeat(direct.SerializeToString())),
            ("ingest", "Submit", generate_frames()),
        ]:
            channel = grpc.insecure_channel(stack.settings.get_address(service))
            method = channel.unary_unary(f"/rangeline.v1.{service.title()}/{name}")

            def call_with_retry(request, method=method):
                while (call := method.future(request)).exception():
                    time.sleep(0.1)
                return call

            for _ in range(2):  # the first round warms up
                until_s, initial_result_count = (
                    time.perf_counter() + seconds / 2,
                    redis.xlen(RESULTS),
                )
                requests_until_deadline = itertools.takewhile(
                    lambda _, s=until_s: time.perf_counter() < s, requests
                )
                call_count = sum(
                    1 for _ in create_unary_sender(call_with_retry, 16)(requests_until_deadline)
                )
                done = (
                    redis.xlen(RESULTS) - initial_result_count
                    if service == "ingest"
                    else call_count
                )
                peak = done / (time.perf_counter() - until_s + seconds / 2)

            initial_result_count = redis.xlen(RESULTS)
            status_counts, sent_count = send_open_loop(method, requests, 5 * peak, seconds)
            answered_count = (
                redis.xlen(RESULTS) - initial_result_count
                if service == "ingest"
                else status_counts["OK"]
            )
            resident = stack.get_resident_mib()[service]
            time.sleep(DEADLINE_S)
            after_ms = statistics.median(_time_call_ms(stack.client, chip, model) for _ in range(9))
            ratios = sent_count / seconds / peak, answered_count / seconds / peak
            cells = f"{peak:,.0f}", f"{ratios[0]:.1f}×", f"{ratios[1]:.0%}", resident
            rows.append([name, *cells, f"{after_ms:.1f}"])
            print(name, dict(status_counts))
    print_table(["call", ">peak/s", ">offered", ">goodput", ">MiB", ">ms/call afterwards"], rows)


def _time_call_ms(client, chip, model):
    started_s = time.perf_counter()
    client.recognize(chip, model=model)
    return (time.perf_counter() - started_s) * 1e3


if __name__ == "__main__":
    typer.run(main)
