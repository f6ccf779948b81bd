"""Labelled datasets: directory scanning, splits and augmentation."""

from rangeline.training.data.dataset import Dataset, Example, load_dataset
from rangeline.training.data.directory_names import get_split_name
from rangeline.training.data.input_files import label_input_files, list_input_files
from rangeline.training.data.labels import normalize_class_name
from rangeline.training.data.scan import (
    ScanEntry,
    ScanResult,
    describe_skipped,
    is_selected,
    scan_directory,
)

__all__ = [
    "Dataset",
    "Example",
    "ScanEntry",
    "ScanResult",
    "describe_skipped",
    "get_split_name",
    "is_selected",
    "label_input_files",
    "list_input_files",
    "load_dataset",
    "normalize_class_name",
    "scan_directory",
]
