"""Size, build time, query time and recall@10 of `vlp search`'s approximate index, on SYNTHETIC vectors.

    python benchmarks/search.py [--rows N] [--graph]

The vectors imitate a CLIP model's: each modality lies in a narrow cone of its own, the images form clusters whose
variance falls with the dimension, and a text shares only a part of its direction with its image. Times are CPU time.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from usearch.index import Index

from data_pipelines.files import versioned_json
from vlp.search import Embeddings

WIDTH, CLUSTERS, QUERIES, ROW_GROUP = 512, 1000, 200, 8192


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype("f4")


class SyntheticSpace:
    """Draws image-like and text-like unit vectors."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.centres = self.noise(CLUSTERS)
        self.spectrum = np.arange(1, WIDTH + 1, dtype="f4") ** -0.5
        self.rotation = np.linalg.qr(self.noise(WIDTH))[0]
        self.image_cone, self.text_cone = unit(self.noise(2))

    def noise(self, count):
        return self.random.standard_normal((count, WIDTH), "f4")

    def contents(self, count):
        centres = self.centres[self.random.integers(CLUSTERS, size=count)]
        return unit((centres + self.noise(count)) * self.spectrum) @ self.rotation

    def images(self, count):
        return unit(self.image_cone + self.contents(count))

    def texts(self, count):
        return unit(self.text_cone + 0.4 * self.contents(count) + 0.9 * unit(self.noise(count)))


def write(path, vectors):
    stamp = versioned_json("vlp-embeddings", 1, {"model": "synthetic", "probes": vectors[:1].tolist()})
    columns = {
        "key": list(map(str, range(len(vectors)))),
        "captions": pyarrow.array([[]] * len(vectors), pyarrow.list_(pyarrow.string())),
        "embedding": pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), WIDTH),
    }
    table = pyarrow.table(columns, metadata={"vlp": stamp})
    pyarrow.parquet.write_table(table, path, row_group_size=ROW_GROUP, write_page_checksum=True)


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def search_all(stored, queries):
    return [[row for row, _ in stored.nearest_rows(torch.from_numpy(query), 10)] for query in queries]


def search_graph(graph, vectors, queries):
    """With 256 candidates scored exactly, as in the index."""
    candidates = (graph.search(query, 256).keys.astype(int) for query in queries)
    return [rows[np.argsort(-vectors[rows] @ query)[:10]] for rows, query in zip(candidates, queries, strict=True)]


def report(name, search, queries, nearest):
    for kind in queries:
        results, seconds = timed(search, queries[kind])
        recall = np.mean([np.isin(true, result) for true, result in zip(nearest[kind], results, strict=True)])
        print(f"{name}, {kind}: recall@10 {recall:.3f}, {seconds / QUERIES * 1e3:.1f} ms a query")


def main(rows, with_graph):
    space = SyntheticSpace()
    vectors = np.concatenate([space.images(min(ROW_GROUP, rows - start)) for start in range(0, rows, ROW_GROUP)])
    queries = {"image-like": space.images(QUERIES), "text-like": space.texts(QUERIES)}
    nearest = {kind: np.argpartition(-asked @ vectors.T, 10)[:, :10].copy() for kind, asked in queries.items()}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLP_CACHE"] = f"{folder}/cache"
        write(path := Path(folder, "synthetic.parquet"), vectors)
        print(f"{rows:,} synthetic vectors of {WIDTH} dimensions: {path.stat().st_size / 1e6:,.0f} MB")
        _, seconds = timed(search_all, Embeddings(path, exact=True), queries["text-like"][:2])
        print(f"exact: {seconds / 2 * 1e3:,.0f} ms a query")
        _, seconds = timed(Embeddings(path).check_rows)
        size = sum(file.stat().st_size for file in Path(folder, "cache").rglob("*"))
        print(f"index: {size / 1e6:,.0f} MB, built in {seconds:.1f} s")
        stored = Embeddings(path)
        print(f"opened again in {timed(stored.check_rows)[1] * 1e3:.0f} ms")
        report("index", partial(search_all, stored), queries, nearest)
    if with_graph:
        graph = Index(ndim=WIDTH, metric="cos", dtype="i8", connectivity=16)
        print(f"HNSW: built in {timed(partial(graph.add, threads=1), np.arange(rows), vectors)[1]:.0f} s")
        for graph.expansion_search in (256, 1024, 4096):
            report(f"HNSW, ef {graph.expansion_search}", partial(search_graph, graph, vectors), queries, nearest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--graph", action="store_true", help="also measure an HNSW graph, which takes minutes to build")
    arguments = parser.parse_args()
    main(arguments.rows, arguments.graph)
