"""Options that several commands share."""

import argparse
from pathlib import Path


def add_study(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, metavar="STUDY", help="a study file (TOML)")
    parser.add_argument("--store", help="a folder or s3:// URL, in place of the study's")
    parser.add_argument("--results", help="a folder or s3:// URL, in place of the study's")


def add_hardware(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: every GPU, else the CPU)")
    parser.add_argument("--workers", type=int, metavar="N", help="how many decode images")


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a folder or s3:// URL")


def in_units(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.2f} TB"
