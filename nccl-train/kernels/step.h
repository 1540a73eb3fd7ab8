/* The kernels of an uncompressed step: copies, the norm, the verdict on it, and AdamW. */

enum { ASSIGN, ACCUMULATE, IN_PLACE };

struct transfer_args {
  double scale;
  /* Each may be null. They multiply the scale by `*factor`, and by `ranks / *active`. */
  const double *factor;
  const u32 *active;
  u32 ranks, mode;
  u64 count;
  struct copy list[COPIES];
};

#ifdef ON_HOST
/* Copies a list that has no casts. Most of the host's many lanes would idle on a short tensor. */
FUNCTION int copy_bytes(const struct copy *list, u64 count) {
  for (u64 t = 0; t < count; t++)
    if (list[t].extent.from_type != list[t].extent.to_type) return 0;
  for (const struct copy *c = list; c < list + count; c++) {
    const u32 type = c->extent.to_type;
    const size_t bytes = (size_t)c->extent.len * (type == F64 ? 8 : type == F32 ? 4 : 2);
    if (c->from)
      memcpy(c->to, c->from, bytes);
    else
      memset(c->to, 0, bytes);
  }
  return 1;
}
#endif

KERNEL(transfer) {
  double scale = a->scale;
  if (a->factor) scale *= *a->factor;
  if (a->active && *a->active) scale *= (double)a->ranks / *a->active;
  if (a->mode == IN_PLACE && scale == 1) return;
#ifdef ON_HOST
  if (a->mode == ASSIGN && scale == 1 && copy_bytes(a->list, a->count)) return;
#endif
  FOR_TILES(tile, t, a->list, a->count) {
    FOR_TILE_GROUPS(i, tile, t, a->list) {
      const struct copy *c = &a->list[t];
      if (c->extent.from_type == F64 || c->extent.to_type == F64)
        copy_double(c, i, scale, a->mode == ACCUMULATE);
      else
        copy_float(c, i, (float)scale, a->mode == ACCUMULATE);
    }
  }
}

struct squares_args {
  /* A running sum for each block. */
  double *partial;
  u64 count;
  struct copy list[COPIES];
};

/* In f64 no square of an f32 overflows, so the sum is finite exactly if the values are. */
KERNEL(squares) {
  double sums[LANES], sum = 0;
  EACH(j) sums[j] = 0;
  FOR_TILES(tile, t, a->list, a->count) {
    FOR_TILE_GROUPS(i, tile, t, a->list) {
      const struct copy *c = &a->list[t];
      double values[LANES];
      load_double(values, c->extent.from_type, c->from, i, lanes_below(c->extent.len, i));
      EACH(j) sums[j] += values[j] * values[j];
    }
  }
  EACH(j) sum += sums[j];
  sum = block_sum(sum);
  if (THREAD == 0) a->partial[BLOCK] += sum;
}

struct total_args {
  const double *partial;
  u64 count;
  double *total;
};

KERNEL(total) {
  if (BLOCK != 0) return;
  double sum = 0;
  for (u64 i = THREAD; i < a->count; i += THREADS) sum += a->partial[i];
  sum = block_sum(sum);
  if (THREAD == 0) *a->total = sum;
}

struct verdict {
  double clip, skip;
};

struct decide_args {
  const double *squares;
  /* The number of ranks that had a batch. */
  const u32 *active;
  double max_norm;
  struct verdict *verdict;
};

KERNEL(decide) {
  if (BLOCK != 0 || THREAD != 0) return;
  const double squares = *a->squares, clip = a->max_norm / (sqrt(squares) + 1e-6);
  const int finite = squares - squares == 0, skip = !finite || *a->active == 0;
  a->verdict->clip = !skip && clip < 1 ? clip : 1;
  a->verdict->skip = skip;
}

/* Unlike pow, this gives the same bits on every target. */
FUNCTION double power(double base, u64 exponent) {
  double result = 1;
  for (; exponent; exponent /= 2, base *= base)
    if (exponent % 2) result *= base;
  return result;
}

struct advance_args {
  struct rates rates;
  const double *skip;
  const u32 *present;
  u64 *steps;
  struct correction *corrections;
  u64 slots;
};

KERNEL(advance) {
  FOR_ITEMS(slot, a->slots) {
    struct correction correction = {0, 0};
    if (*a->skip == 0 && a->present[slot]) {
      const u64 step = ++a->steps[slot];
      correction.step_size = a->rates.lr / (1 - power(a->rates.beta1, step));
      correction.root = sqrt(1 - power(a->rates.beta2, step));
    }
    a->corrections[slot] = correction;
  }
}

struct adamw_args {
  struct rates rates;
  const struct correction *corrections;
  u64 count;
  struct update list[UPDATES];
};

/* The two precisions are kernels of their own, so that f32 does not pay for f64's registers. */
#define ADAMW(REAL)                                                                   \
  FOR_TILES(tile, t, a->list, a->count) {                                             \
    FOR_TILE_GROUPS(i, tile, t, a->list) {                                            \
      const struct correction correction = a->corrections[a->list[t].slot];           \
      if (correction.root != 0) update_##REAL(&a->list[t], i, &a->rates, correction); \
    }                                                                                 \
  }

KERNEL(adamw) { ADAMW(float) }

#define adamw_f64_args adamw_args
KERNEL(adamw_f64) { ADAMW(double) }
