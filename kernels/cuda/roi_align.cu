// RoIAlign over channels-last maps, forward and backward, all levels in one launch.
//
// One block takes one RoI, so neighbouring bins share their cells in L1. Bilinear sampling is
// separable: the block works out each bin row's and bin column's taps once, in shared memory, and
// then its threads only load and add, a vector of channels each.
//
// The launcher defines Scalar (as stored), Real (as computed) and kLanes (channels in a load).

constexpr int kThreads = 224;  // seven warps, for 7×7 bins
constexpr int kResident = sizeof(Real) == 4 && __CUDA_ARCH__ >= 800 ? 4 : 2;  // blocks per SM
constexpr int kMaxLevels = 8;
constexpr int kTableSize = 128;

struct Level {
  void* data;  // [batch, height, width, channels]
  double scale;
  int height, width;
};

struct Problem {
  Level levels[kMaxLevels];
  int level_count, batch, channels, rows, columns, sampling_ratio, aligned, padding;
};

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T lane[kCount];
};

// A RoI along one axis of its map.
struct Axis {
  Real start, step, grid;  // `grid` samples in each bin of length `step`
  int size;                // of the map
  int samples, pairs;      // visited in each bin
};

// What two consecutive samples read along one axis. With 2×2 sampling, that is a whole bin.
struct alignas(16) Taps {
  int cell[4];
  Real weight[4];
};

struct Roi {
  Axis y, x;
  void* data;
  long long origin;  // of its image in `data`
  bool tabled;       // whether its taps fit in shared memory
};

__shared__ Taps table[2][kTableSize];

__device__ Axis make_axis(Real from, Real to, Real scale, int bins, int size, const Problem& p) {
  const Real shift = p.aligned ? 0.5 : 0;
  const Real start = from * scale - shift, extent = to * scale - shift - start;
  const Real step = (p.aligned ? extent : fmax(extent, Real(1))) / bins;
  const bool adaptive = p.sampling_ratio <= 0;
  const Real grid = adaptive ? ceil(step) : Real(p.sampling_ratio);
  // Adaptive samples are over half a cell apart, so only so many can fall on the map.
  const Real visible = adaptive ? fmin(grid, Real(2) * size + 8) : grid;
  const int samples = isfinite(extent) && visible > 0 ? int(visible) : 0;
  return {start, step, grid, size, samples, (samples + 1) / 2};
}

__device__ Taps make_taps(const Axis& axis, int bin, int pair) {
  const Real edge = axis.start + bin * axis.step;
  const Real off_map = floor((-2 - edge) / axis.step * axis.grid);
  const Real skipped = fmin(fmax(off_map, Real(0)), axis.grid - axis.samples);
  Taps taps;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int sample = 2 * pair + i;
    const Real position = edge + (sample + skipped + Real(0.5)) * axis.step / axis.grid;
    const bool counts = sample < axis.samples && position >= -1 && position <= axis.size;
    const Real share = counts ? 1 / axis.grid : 0;
    const Real clamped = fmin(fmax(position, Real(0)), Real(axis.size - 1));
    const int low = int(clamped);
    taps.cell[2 * i] = low;
    taps.cell[2 * i + 1] = min(low + 1, axis.size - 1);
    taps.weight[2 * i] = (1 - (clamped - low)) * share;
    taps.weight[2 * i + 1] = (clamped - low) * share;
  }
  // Close samples share cells. Merging their taps saves loads and atomics.
#pragma unroll
  for (int late = 2; late < 4; ++late) {
#pragma unroll
    for (int early = 0; early < 2; ++early) {
      if (taps.cell[late] != taps.cell[early]) continue;
      taps.weight[early] += taps.weight[late];
      taps.weight[late] = 0;
    }
  }
  return taps;
}

__device__ Taps get_taps(const Roi& roi, bool across, int bin, int pair) {
  const Axis& axis = across ? roi.x : roi.y;
  return roi.tabled ? table[across][bin * axis.pairs + pair] : make_taps(axis, bin, pair);
}

// This block's RoI, with its taps in `table`. One that names no map has no samples.
__device__ Roi load_roi(const Problem& p, const Real* rois, const long long* levels) {
  const Real* box = rois + 5LL * blockIdx.x;
  const long long number = levels[blockIdx.x];
  Roi roi = {};
  if (!(number >= 0 && number < p.level_count && box[0] >= 0 && box[0] < p.batch)) return roi;

  const Level level = p.levels[number];
  roi.y = make_axis(box[2], box[4], level.scale, p.rows, level.height, p);
  roi.x = make_axis(box[1], box[3], level.scale, p.columns, level.width, p);
  roi.data = level.data;
  roi.origin = (long long)box[0] * level.height * level.width * p.channels;
  roi.tabled = roi.y.pairs <= kTableSize / p.rows && roi.x.pairs <= kTableSize / p.columns;
  if (roi.tabled) {
    const int i = threadIdx.x;
    static_assert(kTableSize <= kThreads, "one thread fills one entry");
    const Axis &y = roi.y, &x = roi.x;
    if (i < p.rows * y.pairs) table[0][i] = make_taps(y, i / y.pairs, i % y.pairs);
    if (i < p.columns * x.pairs) table[1][i] = make_taps(x, i / x.pairs, i % x.pairs);
    __syncthreads();  // the table is filled
  }
  return roi;
}

// Calls visit(offset, taps, weight) for each map row that a bin reads: where the row starts in the
// RoI's data, the taps along it, and the row's weight.
template <typename Visit>
__device__ void for_each_row(const Problem& p, const Roi& roi, int bin, Visit visit) {
  const long long row_stride = (long long)roi.x.size * p.channels;
  for (int y_pair = 0; y_pair < roi.y.pairs; ++y_pair) {
    const Taps down = get_taps(roi, false, bin / p.columns, y_pair);
    for (int x_pair = 0; x_pair < roi.x.pairs; ++x_pair) {
      const Taps across = get_taps(roi, true, bin % p.columns, x_pair);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (down.weight[i] == 0) continue;
        visit(roi.origin + down.cell[i] * row_stride, across, down.weight[i]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident) roi_align_forward(
    const __grid_constant__ Problem p,
    const Real* __restrict__ rois,         // [K, 5]
    const long long* __restrict__ levels,  // [K]
    Scalar* __restrict__ output) {         // [K, rows, columns, channels]
  using Channels = Vector<Scalar, kLanes>;
  const Roi roi = load_roi(p, rois, levels);
  const int vectors = p.channels / kLanes, items = p.rows * p.columns * vectors;
  Channels* pooled = reinterpret_cast<Channels*>(output) + (long long)blockIdx.x * items;

  for (int item = threadIdx.x; item < items; item += kThreads) {
    const int channel = item % vectors * kLanes;
    Real sum[kLanes] = {};
    for_each_row(p, roi, item / vectors, [&](long long offset, const Taps& taps, Real row_weight) {
      const Scalar* row = static_cast<const Scalar*>(roi.data) + offset + channel;
      __builtin_assume(__isGlobal(row));
      Channels cells[4];  // all four loads are in flight before the first is used
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        cells[i] = *reinterpret_cast<const Channels*>(row + (long long)taps.cell[i] * p.channels);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Real weight = row_weight * taps.weight[i];
#pragma unroll
        for (int c = 0; c < kLanes; ++c) sum[c] = fma(weight, Real(cells[i].lane[c]), sum[c]);
      }
    });
    Channels result;
#pragma unroll
    for (int c = 0; c < kLanes; ++c) result.lane[c] = Scalar(sum[c]);
    pooled[item] = result;
  }
}

// From sm_90 on, one atomic adds four floats. Before it, a warp's atomics coalesce best when each
// thread has one channel.
#if __CUDA_ARCH__ >= 900
constexpr int kAddLanes = kLanes >= 4 ? 4 : 1;

__device__ void accumulate(float* sums, const Vector<float, 4>& v) {
  atomicAdd(reinterpret_cast<float4*>(sums), float4{v.lane[0], v.lane[1], v.lane[2], v.lane[3]});
}
#else
constexpr int kAddLanes = 1;
#endif

__device__ void accumulate(Real* sums, const Vector<Real, 1>& v) { atomicAdd(sums, v.lane[0]); }

// Adds into the levels' data, which here is zeroed and of type Real.
extern "C" __global__ void __launch_bounds__(kThreads, kResident) roi_align_backward(
    const __grid_constant__ Problem p,
    const Real* __restrict__ rois,         // [K, 5]
    const long long* __restrict__ levels,  // [K]
    const Scalar* __restrict__ grad) {     // [K, rows, columns, channels]
  using Channels = Vector<Scalar, kAddLanes>;
  const Roi roi = load_roi(p, rois, levels);
  const int vectors = p.channels / kAddLanes, items = p.rows * p.columns * vectors;
  const Channels* pooled = reinterpret_cast<const Channels*>(grad) + (long long)blockIdx.x * items;

  for (int item = threadIdx.x; item < items; item += kThreads) {
    const int channel = item % vectors * kAddLanes;
    const Channels incoming = pooled[item];
    for_each_row(p, roi, item / vectors, [&](long long offset, const Taps& taps, Real row_weight) {
      Real* row = static_cast<Real*>(roi.data) + offset + channel;
      __builtin_assume(__isGlobal(row));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (taps.weight[i] == 0) continue;
        const Real weight = row_weight * taps.weight[i];
        Vector<Real, kAddLanes> share;
#pragma unroll
        for (int c = 0; c < kAddLanes; ++c) share.lane[c] = weight * Real(incoming.lane[c]);
        accumulate(row + (long long)taps.cell[i] * p.channels, share);
      }
    });
  }
}
