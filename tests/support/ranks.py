"""Ranks as threads of this process, joined by real gloo groups. Each process would cost seconds."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import torch.distributed as dist

from stoker import KvCacheConfig
from stoker.core.config import EngineConfig
from stoker.core.layout import Place
from stoker.engine.ranks.launchers import layout_of
from stoker.parallel.fitting import check_layout
from stoker.parallel.mesh import Mesh
from stoker.parallel.share import RankShare
from stoker.worker.blueprint import read_blueprint
from stoker.worker.startup import load_worker
from tests.support.logits import worker_logits

_abandoned = []


def on_cpu(model, kv_cache_dtype="auto", **settings):
    cache = KvCacheConfig(max_tokens=256, dtype=kv_cache_dtype)
    return EngineConfig(
        model=model, dtype="float32", device="cpu", kv_cache_config=cache, **settings
    )


def on_each_rank(layout, work):
    """`work(mesh)` for each. The first error is raised."""
    store, errors, meshes = dist.HashStore(), [], []

    def check():
        if errors:
            raise errors[0]

    def run(rank):
        try:
            place = Place(layout, rank)
            meshes.append(
                mesh := Mesh.connect(place, torch.device("cpu"), store, "127.0.0.1", check)
            )
            return work(mesh)
        except BaseException as error:
            errors.append(error)

    with ThreadPoolExecutor(layout.world_size) as pool:
        results = list(pool.map(run, range(layout.world_size)))
    if errors:
        _abandoned.extend(meshes)  # A group's destructor waits for whatever it was sending.
    check()
    return results


def ranks_logits(config, ids, **options):
    def work(mesh):
        return worker_logits(load_worker(config, share=RankShare(mesh)), ids, **options)

    check_layout(layout := layout_of(config), read_blueprint(config))
    return on_each_rank(layout, work)[0]


def followers_of(pid=None):
    """By rank."""
    commands = {each: each.cmdline() for each in psutil.Process(pid or os.getpid()).children(True)}
    module = "stoker.engine.ranks.follower"
    return {
        int(words[words.index(module) + 2]): each
        for each, words in commands.items()
        if module in words
    }


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
