"""The names of the Prometheus metrics, and the latency buckets, for exporters and for queries.

A counter's name includes `_total`, as its samples do. prometheus_client accepts it in that form.
"""

from typing import Final

LATENCY_BUCKETS_S: Final = (
    *(round(step * 10.0**power, 6) for power in range(-5, 1) for step in (5, 10, 25)),
)
"""The upper bounds of every latency histogram, from 50 µs to 25 s."""

# Every service
READY: Final = "rangeline_ready"
RPC_DURATION: Final = "rangeline_rpc_duration_seconds"
RPC_FAILURES: Final = "rangeline_rpc_failures_total"

# Ingest and inference
BACKLOG_AGE: Final = "rangeline_backlog_age_seconds"
BACKLOG_FRAMES: Final = "rangeline_backlog_frames"
BATCH_SIZE: Final = "rangeline_batch_size"
CONFIDENCE: Final = "rangeline_confidence_ratio"
DEAD_FRAMES: Final = "rangeline_dead_frames_total"
FRAME_DURATION: Final = "rangeline_frame_duration_seconds"
FRAMES: Final = "rangeline_frames_total"
MODEL_LOADED: Final = "rangeline_model_loaded"
RECOGNITIONS: Final = "rangeline_recognitions_total"
REDIS_MEMORY_USED: Final = "rangeline_redis_memory_used_ratio"
STAGE_DURATION: Final = "rangeline_stage_duration_seconds"

# The jobs service and its workers
JOB_WAIT: Final = "rangeline_job_wait_seconds"
JOBS: Final = "rangeline_jobs"
JOBS_FINISHED: Final = "rangeline_jobs_finished_total"
TRAINING_LOSS: Final = "rangeline_training_loss"
TRAINING_PROGRESS: Final = "rangeline_training_progress_ratio"
TRAINING_VALIDATION_ACCURACY: Final = "rangeline_training_validation_accuracy_ratio"
TRIALS: Final = "rangeline_trials_total"
WORKER_BUSY: Final = "rangeline_worker_busy"

# The cost service
COST_QUERIES: Final = "rangeline_cost_queries_total"
