"""The indexer of sparse attention, which picks the blocks of keys that each query attends to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxmoe.kernels.common import wide
from jaxmoe.kernels.portable_attention import Selection
from jaxmoe.layers import Linear
from jaxmoe.mesh import join_sequence, split_sequence
from jaxmoe.models.cache import Heads, KVCache
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.layout import Documents
from jaxmoe.models.norm import RMSNorm
from jaxmoe.models.rope import Angles
from jaxmoe.routing import ROUTER_CHOICES

_SLICE = 256  # the queries whose scores exist at once
Keys = Float[Array, "batch _seq 1 dim"]


class _Blocks(NamedTuple):
    """The blocks of whole rows. They start anew in each document, and are numbered along the row.

    Attributes:
        members: The positions of each complete block's tokens.
        own: Each token's block.
        first: For each token, the first block of its document.
        open_from: For each token, the first block that is not complete with it.
    """

    members: Int[Array, "batch blocks size"]
    own: Int[Array, "batch seq"]
    first: Int[Array, "batch seq"]
    open_from: Int[Array, "batch seq"]

    @classmethod
    def of(cls, segments: Int[Array, "batch seq"], size: int) -> "_Blocks":
        """Cut each document into blocks of `size` tokens."""
        documents, length = Documents.of(segments), segments.shape[1]
        order, ids = documents
        assert order is not None
        assert ids is not None
        opens = jnp.diff(ids, axis=1, prepend=ids[:, :1]) != 0
        offset = jnp.arange(length) - lax.cummax(jnp.where(opens, jnp.arange(length), 0), axis=1)
        closes = offset % size == size - 1
        complete = closes.cumsum(1, dtype=jnp.int32)
        last = jax.vmap(lambda row: jnp.nonzero(row, size=length // size)[0])(closes)
        members = jax.vmap(lambda row, at: row[at])(
            order, last[..., None] + jnp.arange(1 - size, 1)
        )
        own = complete - closes
        return cls(members, *map(documents.unsort, (own, own - offset // size, complete)))


class BlockIndexer(nnx.Module):
    """Scores each block by the mean of its keys (see `Indexer`).

    A choice has no gradient, so its weights are never trained, decayed or adapted.
    """

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        assert config.indexer is not None
        self.sizes = sizes = config.indexer
        self.rope, self.rope_dim = config.rope, config.rope_dim
        width = (sizes.heads + 1) * sizes.head_dim
        self.qk = Linear(config.d_model, width, use_bias=False, role="other", rngs=rngs)
        self.q_norm, self.k_norm = (RMSNorm(config, sizes.head_dim, rngs) for _ in range(2))

    def project(self, x: Float[Array, "batch seq d"], angles: Angles) -> tuple[Heads, Keys]:
        """Return the tokens' queries, and their keys before pooling."""
        heads = self.qk(x).reshape(*x.shape[:2], -1, self.sizes.head_dim)
        q, k = jnp.split(heads, [self.sizes.heads], axis=2)
        return lax.stop_gradient((self.rope.rotate(self.q_norm(q), angles), k))

    @jax.named_scope("indexer")
    def select(
        self, q: Heads, k: Keys, angles: Angles, segments: Int[Array, "batch seq"] | None
    ) -> Selection:
        """Pick the blocks of every query, for whole rows."""
        if segments is None:  # XLA would fold the sums over a constant, which takes long
            segments = lax.optimization_barrier(jnp.zeros(q.shape[:2], jnp.int32))
        k, (cos, sin), segments = join_sequence((k, angles, segments))
        blocks, rows = _Blocks.of(segments, self.sizes.block), jnp.arange(len(k))[:, None]
        starts = blocks.members[..., 0]
        at_starts = cos[rows % len(cos), starts], sin[rows % len(sin), starts]
        pooled = self._pooled(k[rows[..., None], blocks.members], at_starts)
        numbers = jnp.arange(pooled.shape[1])

        def choose(inputs: tuple[Array, Array, Array]) -> Int[Array, "batch budget"]:
            query, first, open_from = inputs
            complete = (numbers >= first[:, None]) & (numbers < open_from[:, None])
            return self._best(query, pooled, complete)

        by_query = q, *split_sequence((blocks.first, blocks.open_from))
        chosen = lax.map(choose, tuple(x.swapaxes(0, 1) for x in by_query), batch_size=_SLICE)
        # Saved like a router's choices, so that a recomputed layer attends to the same keys.
        chosen = checkpoint_name(chosen.swapaxes(0, 1), ROUTER_CHOICES)
        return Selection(blocks.own, blocks.open_from, join_sequence(chosen))

    def narrow(self, q: Heads, cache: KVCache) -> KVCache:
        """Return the part of the cache that each row's one new query attends to."""
        assert cache.stored.indexer_keys is not None
        k, lengths = cache.stored.indexer_keys[cache.index].swapaxes(1, 2), cache.lengths
        if k.shape[1] <= self.sizes.reach:
            return cache
        size, budget = self.sizes.block, self.sizes.budget // self.sizes.block
        numbers, complete = jnp.arange(k.shape[1] // size), lengths[:, None] // size
        members = k[:, : len(numbers) * size].reshape(len(k), len(numbers), size, *k.shape[2:])
        pooled = self._pooled(members, self.rope.angles(size * numbers[None], self.rope_dim))
        best = jnp.pad(self._best(q[:, 0], pooled, numbers < complete), ((0, 0), (0, 1)))
        # The incomplete block follows the chosen ones, which are best first.
        count = jnp.minimum(complete, budget)
        blocks = jnp.where(jnp.arange(budget + 1) < count, best, complete)
        slots = (blocks[..., None] * size + jnp.arange(size)).reshape(len(k), -1)
        return cache.select(jnp.minimum(slots, k.shape[1] - 1), count[:, 0] * size + lengths % size)

    def _pooled(
        self, members: Float[Array, "batch blocks size 1 dim"], angles: Angles
    ) -> Float[Array, "batch blocks dim"]:
        mean = members.mean(2, dtype=wide(members.dtype)).astype(members.dtype)
        return lax.stop_gradient(self.rope.rotate(self.k_norm(mean), angles)[:, :, 0])

    def _best(
        self,
        q: Float[Array, "batch heads dim"],
        pooled: Float[Array, "batch blocks dim"],
        complete: Bool[Array, "batch blocks"],
    ) -> Int[Array, "batch budget"]:
        """Rank the complete blocks, the earlier first on ties. Any others fill up the budget."""
        scores = jnp.einsum("bhd,bnd->bhn", q, pooled, preferred_element_type=wide(q.dtype))
        scores = jnp.where(complete, jax.nn.relu(scores).sum(1), -jnp.inf)
        return lax.top_k(scores, self.sizes.budget // self.sizes.block)[1]
