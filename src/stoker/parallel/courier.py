"""Moves KV pages between servers with NIXL. Each rank has a courier, on a thread of its own.

The reader does the work. After the pages it reads the offer's token, which the owner erases before
it reuses them: if that is still there, so were they.
"""

import contextlib
import logging
import os
import threading
import uuid
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

import numpy as np
import torch

from stoker.core.errors import ConfigError
from stoker.core.transfer import TOKEN_BYTES, Fetch, Offer, RankMap, TransferError
from stoker.ops.staging import upload
from stoker.parallel.cache_maps import Runs, map_layers, plan_reads
from stoker.worker.worker import Worker

NUM_TOKENS = 4096  # So many offers can be open, or be read, at once.
# NIXL's own thread would spin on a core. An owner must answer soon, and an idle reader need not.
_BUSY_SECONDS, _OWNER_SECONDS, _IDLE_SECONDS = 0.0002, 0.002, 0.1


@dataclass(eq=False)
class _Reading:
    fetch: Fetch
    deadline: float
    row: int  # Of the tokens.
    peers: set[str] = field(default_factory=set)
    handles: list[Any] = field(default_factory=list)
    has_pages: bool = False


class Courier:
    def __init__(self, worker: Worker, *, is_owner: bool) -> None:
        self.tokens = np.zeros((NUM_TOKENS, TOKEN_BYTES), np.uint8)
        self.returned: SimpleQueue[bytes] = SimpleQueue()  # Tokens whose pages have been read.
        self.results: SimpleQueue[tuple[int, str | None]] = SimpleQueue()  # With any problem.
        self._history, self._device = worker.runner.tables.history, worker.runner.ops.device
        layers = map_layers(worker.runner.model, worker.draft_layers)
        self._draft_caches = [layer.cache for layer in worker.draft_layers]
        self._caches = [layer.cache for layer in layers]
        with self._on_device():
            self._agent = _start_agent(self._caches, torch.from_numpy(self.tokens))
        gpu = self._device.index if self._device.type == "cuda" else None
        self.map = RankMap(self._agent.get_agent_metadata(), gpu, list(layers.values()))
        self._peers: dict[bytes, str] = {}  # Their names, by their metadata.
        self._readings: list[_Reading] = []
        self._free_rows = list(range(NUM_TOKENS))
        self._ended: list[tuple[int, str | None]] = []  # Held back until connections are closed.
        self._jobs: SimpleQueue[tuple[Fetch, Any] | Offer | None] = SimpleQueue()
        self._rest_seconds = _OWNER_SECONDS if is_owner else _IDLE_SECONDS
        self._thread = threading.Thread(target=self._run, name="stoker-courier", daemon=True)
        self._thread.start()

    def address_of(self, row: int) -> int:
        return self.tokens[row].ctypes.data

    @torch.inference_mode()
    def fetch(self, fetch: Fetch, token_ids: list[int] | None = None) -> None:
        """It gets one result, after which nothing more is written to its pages."""
        with self._on_device():
            pages = upload(np.array(fetch.targets, np.int64), self._device)
            if token_ids is not None:  # Penalties read them.
                rows = np.array(token_ids, np.int32).reshape(len(pages), -1)
                self._history[pages] = upload(rows, self._device)
            for cache in self._draft_caches:
                cache.view(torch.uint8).index_fill_(1, pages, 0)
            is_gpu = self._device.type == "cuda"
            self._jobs.put((fetch, torch.cuda.current_stream().record_event() if is_gpu else None))

    def give_back(self, offer: Offer) -> None:
        """Lets the owner free the pages before their time is up."""
        self._jobs.put(offer)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _on_device(self) -> Any:
        is_gpu = self._device.type == "cuda"
        return torch.cuda.device(self._device) if is_gpu else contextlib.nullcontext()

    def _run(self) -> None:
        with self._on_device():
            while self._take_job():
                with contextlib.suppress(Exception):  # A peer has gone, which its readings find.
                    for tokens in self._agent.get_new_notifs().values():
                        for token in tokens:
                            self.returned.put(token)
                for reading in list(self._readings):
                    self._attempt(reading, self._advance)
        for reading in list(self._readings):
            self._attempt(reading, _give_up)

    def _take_job(self) -> bool:
        try:
            job = self._jobs.get(timeout=_BUSY_SECONDS if self._readings else self._rest_seconds)
        except Empty:
            return True
        if isinstance(job, Offer):
            with contextlib.suppress(Exception):  # Then they are freed when their time is up.
                self._agent.send_notif(self._peer(job.ranks[0]), job.token)
        elif job is not None:
            fetch, earlier_work = job
            if earlier_work is not None:
                earlier_work.synchronize()
            self._readings.append(
                _Reading(fetch, monotonic() + fetch.seconds, self._free_rows.pop())
            )
            self._attempt(self._readings[-1], self._read_pages)
        return job is not None

    def _attempt(self, reading: _Reading, action: Any) -> None:
        try:
            if reading in self._readings:
                action(reading)
        except TransferError as error:
            self._end(reading, str(error))
        except Exception as error:  # NIXL has a type for each of its codes.
            problem = str(error) if isinstance(error, TimeoutError) else f"NIXL reports {error}"
            # Only closing the connections stops the writes, and it ends all that share them.
            peers = reading.peers
            for each in [x for x in self._readings if x is reading or x.peers & peers]:
                self._end(each, problem)
            for name in peers:
                with contextlib.suppress(Exception):
                    self._agent.remove_remote_agent(name)
            self._peers = {key: name for key, name in self._peers.items() if name not in peers}
        self._report()

    def _read_pages(self, reading: _Reading) -> None:
        offer, targets = reading.fetch.offer, reading.fetch.targets
        reads = plan_reads(self.map, targets, offer.ranks, offer.pages[-len(targets) :])
        for rank, (here, there) in reads.items():
            memory = "DRAM" if self.map.gpu is None else "VRAM"
            self._read(reading, offer.ranks[rank], here, there, memory)

    def _advance(self, reading: _Reading) -> None:
        states = {self._agent.check_xfer_state(handle) for handle in reading.handles}
        if "ERR" in states:
            raise RuntimeError("a failed transfer")
        offer = reading.fetch.offer
        if "PROC" in states:
            if monotonic() > reading.deadline:
                _give_up(reading)
        elif not reading.has_pages:
            reading.has_pages, self.tokens[reading.row] = True, 0
            addresses = self.address_of(reading.row), offer.token_address
            here, there = (np.array([[at, TOKEN_BYTES, 0]], np.uint64) for at in addresses)
            self._read(reading, offer.ranks[0], here, there, "DRAM")
        elif self.tokens[reading.row].tobytes() != offer.token:
            raise TransferError("the context server no longer keeps the pages")
        else:
            self._end(reading, None)

    def _read(self, reading: _Reading, rank: RankMap, here: Runs, there: Runs, memory: str) -> None:
        agent, peer = self._agent, self._peer(rank)
        reading.peers.add(peer)
        lists = (agent.get_xfer_descs(runs, memory) for runs in (here, there))
        reading.handles.append(agent.initialize_xfer("READ", *lists, peer))
        agent.transfer(reading.handles[-1])

    def _peer(self, rank: RankMap) -> str:
        if rank.agent not in self._peers:
            name = self._agent.add_remote_agent(rank.agent)
            self._peers[rank.agent] = name.decode() if isinstance(name, bytes) else name
        return self._peers[rank.agent]

    def _end(self, reading: _Reading, problem: str | None) -> None:
        for handle in reading.handles:
            with contextlib.suppress(Exception):
                handle.release()
        self._readings.remove(reading)
        self._free_rows.append(reading.row)
        self._ended.append((reading.fetch.id, problem))

    def _report(self) -> None:
        while self._ended:
            self.results.put(self._ended.pop())


def _give_up(reading: _Reading) -> None:
    raise TimeoutError("the transfer took too long")


def _start_agent(caches: list[torch.Tensor], tokens: torch.Tensor) -> Any:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    try:
        from nixl._api import nixl_agent, nixl_agent_config

        logging.getLogger("nixl").setLevel(logging.WARNING)
        agent = nixl_agent(uuid.uuid4().hex, nixl_agent_config(enable_prog_thread=False))
        agent.register_memory(caches)
        agent.register_memory([tokens])
    except Exception as error:
        devices = os.environ["UCX_NET_DEVICES"]
        raise ConfigError(f"NIXL cannot start with UCX_NET_DEVICES={devices}: {error}") from None
    return agent
