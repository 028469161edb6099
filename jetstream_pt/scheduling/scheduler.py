"""Plans steps: decodes first, then prompts packed and chunked into the rest of the token budget."""

import bisect
import itertools
from operator import attrgetter

import numpy as np

from jetstream_pt.request import FinishReason, Request
from jetstream_pt.scheduling.pages import PagePool
from jetstream_pt.scheduling.queue import WaitingQueue
from jetstream_pt.scheduling.sequence import NO_SLOT, Sequence, Step

_rank = attrgetter("rank")


class Scheduler:
    """The same calls in the same order give the same plans, which is what keeps several hosts in step.

    A sequence waits, takes a slot with pages for its whole prompt, is prefilled, then decodes. When pages run out the
    lowest-ranked one gives its pages up but keeps its slot, so its tokens and sampler state stay on the device; it is
    recomputed before anything new is admitted.

    A plan counts as done the moment it is made: the device runs steps in order, so pages may be shared or reused
    by a later span before the step that fills them has finished.
    """

    def __init__(self, slots: int, max_length: int, pages: PagePool, buckets: tuple[int, ...], cuts: int) -> None:
        """A prompt may wait for up to `cuts` more steps so that buckets are full."""
        self.pages = pages
        self.page_table = np.zeros((slots, pages.pages_for(max_length)), np.int32)
        self.sequences: dict[int, Sequence] = {}
        self.receiving: dict[Sequence, None] = {}  # They have a slot, and pages that another engine is to fill.
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._buckets = buckets
        self._cuts = cuts
        self._arrivals = itertools.count()
        self._free_slots = list(range(slots - 1, -1, -1))
        self._waiting = WaitingQueue()
        self._prefilling: Sequence | None = None  # Prompts are served one after another, so only one is ever cut.
        self._decoding: list[Sequence] = []  # By rank.
        self._preempted: list[Sequence] = []  # By rank.

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self.page_table) - len(self._free_slots)

    def add(self, request: Request, *, lease: bool = False) -> Sequence:
        """Queues a request. With `lease` it stops at its first token and keeps its pages until `insert` or `end`."""
        length = len(request.prompt)
        sequence = self.sequences[request.id] = Sequence(
            request,
            rank=(request.params.priority, next(self._arrivals)),
            tokens=list(request.prompt),
            length=length,
            limit=length + (1 if lease else request.max_tokens),
            unscored=0 if request.params.prompt_logprobs is None else length - 1,
            leasing=lease and request.max_tokens > 1,
        )
        self._waiting.push(sequence)
        return sequence

    def insert(self, sequence: Sequence) -> None:
        """Queues a leased sequence for a slot, to decode from the pages it holds."""
        self._vacate(sequence)
        sequence.leasing = False
        sequence.limit = len(sequence.request.prompt) + sequence.request.max_tokens
        self._waiting.push(sequence)

    def add_remote(self, request: Request, first_token: int) -> None:
        """Queues a sequence that was prefilled elsewhere. When there is room, it appears in `receiving`."""
        sequence = self.add(request)
        sequence.tokens.append(first_token)
        sequence.length += 1
        sequence.unscored = 0
        sequence.remote = True

    def received(self, sequence: Sequence, *, filled: bool) -> None:
        """It decodes from the next step on or, if its pages never came, is recomputed like a preempted one."""
        del self.receiving[sequence]
        sequence.remote = False
        if filled:
            sequence.computed = sequence.length - 1
            self._publish(sequence)
        else:
            self._drop_pages(sequence)
        bisect.insort(self._decoding if filled else self._preempted, sequence, key=_rank)

    def plan(self) -> Step | None:
        """The next step, or None if nothing can run."""
        step = Step()
        preemptions = self.preemptions
        for sequence in [sequence for sequence in self._decoding if sequence.length == sequence.limit]:
            # Its last token is on the way, so its slot need not wait for that to arrive.
            self._vacate(sequence)
        self._plan_decodes(step)
        self._plan_prefills(step, admit=self.preemptions == preemptions)
        if step.size:
            return step
        if self._preempted or self._waiting:
            return self.plan() if self.preemptions > preemptions or self._reclaim_queued_pages() else None
        return None

    def decoding_only(self) -> list[Sequence]:
        """The sequences that the next step will decode, if it has nothing else to do."""
        if self._prefilling or self._preempted or (self._waiting and self._free_slots):
            return []
        return [sequence for sequence in self._decoding if sequence.length < sequence.limit]

    def add_drafts(self, step: Step, counts: dict[Sequence, int]) -> None:
        """Lengthens the spans of a step just planned, as far as pages allow. `rewind` must follow before the next."""
        if step.size != len(step.sampled) or step.admitted:
            return
        for index, sequence in enumerate(step.sampled):
            room = (len(sequence.pages) + self.pages.available) * self.pages.page_size - sequence.computed
            if count := min(counts.get(sequence, 0), sequence.limit - sequence.length, room):
                step.drafts[sequence] = count
                step.counts[index] += count
                step.size += count
                sequence.computed += count
                sequence.length += count
                while len(sequence.pages) < self.pages.pages_for(sequence.computed):
                    self._add_page(sequence)

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        """Takes back the drafts that were wrong; their positions are written again."""
        sequence.computed -= rejected
        sequence.length -= rejected
        sequence.drafted = min(sequence.drafted, sequence.computed)

    def accept(self, sequence: Sequence, token: int) -> FinishReason | None:
        """Records a token that has reached the host, and ends the sequence if it is the last."""
        tokens = sequence.tokens
        tokens.append(token)
        if token in sequence.request.stop_ids:
            self.end(sequence)
            return "stop"
        if len(tokens) == sequence.limit and not sequence.leasing:
            self.end(sequence)
            return "length"
        return None

    def end(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds. Tokens still on their way to it must be dropped."""
        sequence.ended = True
        sequence.leasing = False
        del self.sequences[sequence.request.id]
        self._waiting.discard(sequence)
        self._vacate(sequence)

    def forget_prefixes(self) -> None:
        """Empties the prefix cache and keeps what has been computed so far out of it, for a change of weights."""
        self.pages.forget()
        for sequence in self.sequences.values():
            sequence.chain = None

    def _plan_decodes(self, step: Step) -> None:
        page_size = self.pages.page_size
        slots, starts = step.slots, step.starts
        # Preemption only shortens the list from its end, which this loop has yet to reach.
        for sequence in self._decoding:
            position = sequence.computed
            if not position % page_size and not self._grow(sequence):
                break
            slots.append(sequence.slot)
            starts.append(position)
            sequence.computed = position + 1
            sequence.length = position + 2
        step.size = len(slots)
        step.counts.extend([1] * step.size)
        step.sampled.extend(self._decoding)

    def _grow(self, sequence: Sequence) -> bool:
        """Gives a decoding sequence the page for its next position. False if it was itself preempted instead."""
        self._publish(sequence)
        if sequence.computed < len(sequence.pages) * self.pages.page_size:
            return True
        while not self.pages.available:
            victim = self._decoding[-1]
            if self._prefilling and self._prefilling.rank > victim.rank:
                victim, self._prefilling = self._prefilling, None
            else:
                self._decoding.pop()
            self._drop_pages(victim)
            bisect.insort(self._preempted, victim, key=_rank)
            self.preemptions += 1
            if victim is sequence:
                return False
        self._add_page(sequence)
        return True

    def _add_page(self, sequence: Sequence) -> None:
        page = self.pages.allocate()
        self.page_table[sequence.slot, len(sequence.pages)] = page
        sequence.pages.append(page)

    def _plan_prefills(self, step: Step, *, admit: bool) -> None:
        budget = self._buckets[-1]
        while step.size < budget:
            sequence = self._prefilling = self._prefilling or (self._admit(step) if admit else None)
            if sequence is None:
                return
            if sequence.remote:
                self.receiving[sequence], self._prefilling = None, None
                continue
            start = sequence.computed
            count = self._chunk(step, sequence, min(sequence.length - start, budget - step.size))
            self._plan_scores(step, sequence, start + count)
            step.add(sequence.slot, start, count)
            sequence.computed += count
            self._publish(sequence)
            if sequence.computed < sequence.length:
                return
            sequence.length += 1
            step.sampled.append(sequence)
            bisect.insort(self._decoding, sequence, key=_rank)
            self._prefilling = None

    def _chunk(self, step: Step, sequence: Sequence, count: int) -> int:
        """Under a backlog, ends a step at the last bucket's edge that its prompts reach.

        The tail of the prompt that is cut rides in what would be padding of later steps.
        """
        if sequence.cuts == self._cuts or not self._waiting or len(self._free_slots) > 1 or not step.size:
            return count
        reach = step.size + count + (self._waiting.peek().length if self._free_slots else 0)
        edge = self._buckets[max(bisect.bisect_right(self._buckets, reach) - 1, 0)]
        if not step.size < edge < step.size + count:
            return count
        sequence.cuts += 1
        return edge - step.size

    def _plan_scores(self, step: Step, sequence: Sequence, end: int) -> None:
        if not sequence.unscored:
            return
        last = len(sequence.request.prompt) - 1
        positions = range(last - sequence.unscored, min(end, last))
        if positions:
            step.scored.append((sequence, step.size + positions.start - sequence.computed, positions))
            sequence.unscored -= len(positions)

    def _admit(self, step: Step) -> Sequence | None:
        """The next sequence to prefill, with a slot and pages, if there is room for it."""
        if self._preempted:
            if not self._take_pages(self._preempted[0]):
                return None
            sequence = self._preempted.pop(0)
        else:
            if not self._waiting or not self._free_slots or not self._take_pages(self._waiting.peek()):
                return None
            sequence = self._waiting.pop()
            sequence.slot = self._free_slots.pop()
            if not sequence.remote:
                step.admitted.append(sequence)
            if sequence.length == len(sequence.request.prompt):
                sequence.cached_tokens = sequence.computed
                self.prefix_hit_tokens += sequence.computed
        self.page_table[sequence.slot, : len(sequence.pages)] = sequence.pages
        return sequence

    def _take_pages(self, sequence: Sequence) -> bool:
        """Gets pages for all of a sequence's tokens, from the cache where it can."""
        pages, salt = self.pages, sequence.request.cache_salt
        hits: list[int] = []
        chain = sequence.chain
        if not sequence.pages and salt is not None:
            # The last position is always computed, for its logits, and so is each one still to be scored.
            limit = len(sequence.request.prompt) - 1 - sequence.unscored if sequence.unscored else sequence.length - 1
            hits, chain = pages.match(salt, sequence.tokens, limit)
        fresh = pages.pages_for(sequence.length) - len(sequence.pages) - len(hits)
        revived = sum(not pages.holders(page) for page in hits)
        # A page to spare for each decoding sequence, or it would be preempted as soon as it was prefilled.
        if fresh + revived + len(self._decoding) > pages.available:
            return False
        if not sequence.pages:
            pages.share(hits)
            sequence.pages, sequence.chain = hits, chain
            sequence.computed = sequence.published = len(hits) * pages.page_size
        sequence.pages.extend(pages.allocate() for _ in range(fresh))
        return True

    def _reclaim_queued_pages(self) -> bool:
        """Breaks a standstill: inserted sequences give up the pages they are queueing with, to recompute them later."""
        queued = [s for s in self.sequences.values() if s.pages and s.slot == NO_SLOT and not s.leasing]
        for sequence in queued:
            self._drop_pages(sequence)
        return bool(queued)

    def _publish(self, sequence: Sequence) -> None:
        size = self.pages.page_size
        known = min(sequence.computed, len(sequence.tokens))
        while sequence.chain is not None and sequence.published + size <= known:
            start = sequence.published
            page = sequence.pages[start // size]
            sequence.chain = self.pages.publish(sequence.chain, sequence.tokens[start : start + size], page)
            sequence.published += size

    def _drop_pages(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pages.release(sequence.pages)
        sequence.pages, sequence.chain = [], None
        sequence.computed = sequence.drafted = sequence.published = 0

    def _vacate(self, sequence: Sequence) -> None:
        """Takes back a sequence's slot and, unless they are leased, its pages."""
        if sequence.slot != NO_SLOT:
            if sequence is self._prefilling:
                self._prefilling = None
            elif sequence.remote:
                del self.receiving[sequence]
            else:
                (self._decoding if sequence.pages else self._preempted).remove(sequence)
            self._free_slots.append(sequence.slot)
            sequence.slot = NO_SLOT
        if not sequence.leasing:
            self._drop_pages(sequence)
