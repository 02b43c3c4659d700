// Exact greedy NMS within groups, for a whole batch, over candidates already ranked by score.
//
// Groups never interact, so they are dealt out to `parts` blocks per image. A block settles its
// candidates 32 at a time, one warp each, against the survivors so far and against each other.
// No N×N mask is built, and the work ends with the last wanted survivor.
//
// The launcher defines Real.

constexpr int kWarp = 32;
constexpr int kThreads = kWarp * kWarp;
constexpr unsigned kAllLanes = 0xffffffffu;

struct alignas(16) Box {
  Real x1, y1, x2, y2;
};

// The same operations in the same order as on the CPU, so that both round alike.
__device__ bool overlaps(Box a, Box b, Real threshold) {
  const Real width = fmax(Real(0), fmin(a.x2, b.x2) - fmax(a.x1, b.x1));
  const Real height = fmax(Real(0), fmin(a.y2, b.y2) - fmax(a.y1, b.y1));
  const Real common = width * height;
  if (common == 0 && threshold >= 0) return false;  // most pairs, and it spares the division
  const Real areas = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1);
  return common / (areas - common) > threshold;
}

struct Tally {
  int before, total;
};

// How many threads of the block raise `flag`: those before this one, and all of them.
__device__ Tally tally(bool flag) {
  __shared__ int per_warp[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const unsigned raised = __ballot_sync(kAllLanes, flag);
  __syncthreads();  // the previous call's counts have been read
  if (lane == 0) per_warp[warp] = __popc(raised);
  __syncthreads();  // every warp has counted
  Tally result = {__popc(raised & ((1u << lane) - 1)), 0};
  for (int other = 0; other < kWarp; ++other) {
    if (other < warp) result.before += per_warp[other];
    result.total += per_warp[other];
  }
  return result;
}

// Greedy NMS among a warp's 32 candidates, where bit i of `rivals` says that the better candidate
// i overlaps this lane's. Every pass settles at least one more lane, and most take two or three.
__device__ unsigned settle(bool eligible, unsigned rivals) {
  unsigned alive = __ballot_sync(kAllLanes, eligible), previous;
  do {
    previous = alive;
    alive = __ballot_sync(kAllLanes, eligible && !(rivals & previous));
  } while (alive != previous);
  return alive;
}

// One block for each part of each image. Sets `survives` by rank.
extern "C" __global__ void __launch_bounds__(kThreads, 1) mark_survivors(
    const Box* __restrict__ boxes,         // [B, n]
    const long long* __restrict__ groups,  // [B, n]
    const long long* __restrict__ order,   // [B, n], indices by rank
    const int* __restrict__ candidates,    // [B], how many of the first ranks take part
    Box* kept_boxes,                       // [B, parts, wanted], scratch
    long long* kept_groups,                // [B, parts, wanted], scratch
    bool* __restrict__ survives,           // [B, n], all false
    int n, int parts, int wanted, Real threshold) {
  __shared__ Box queued_box[kThreads];
  __shared__ unsigned short queued_thread[kThreads];
  __shared__ long long queued_group[kThreads];
  __shared__ unsigned rivals[kWarp];
  __shared__ bool eligible[kWarp];

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int image = blockIdx.x / parts, part = blockIdx.x % parts;
  const long long row = (long long)image * n;
  kept_boxes += (long long)blockIdx.x * wanted;
  kept_groups += (long long)blockIdx.x * wanted;

  // A survivor past this part's first `wanted` cannot be among the image's first `wanted`.
  const int ranks = candidates[image];
  int kept = 0;
  for (int first_rank = 0; first_rank < ranks && kept < wanted; first_rank += kThreads) {
    // Queue this part's share of the next ranks, in order.
    const int rank = first_rank + threadIdx.x;
    const long long index = row + (rank < ranks ? order[row + rank] : 0);
    const long long group = groups[index];
    const bool ours = rank < ranks && unsigned(group) % parts == part;
    const Tally queue = tally(ours);
    if (ours) {
      queued_box[queue.before] = boxes[index];
      queued_group[queue.before] = group;
      queued_thread[queue.before] = threadIdx.x;
    }
    __syncthreads();  // the queue is filled

    for (int first = 0; first < queue.total && kept < wanted; first += kWarp) {
      const int own = first + warp, mate = first + lane;
      bool beaten = own >= queue.total, rivalled = false;
      if (!beaten) {
        const Box box = queued_box[own];
        const long long own_group = queued_group[own];
#pragma unroll 2
        for (int i = lane; i < kept; i += kWarp) {
          beaten |= kept_groups[i] == own_group && overlaps(kept_boxes[i], box, threshold);
        }
        rivalled = mate < own && queued_group[mate] == own_group &&
                   overlaps(queued_box[mate], box, threshold);
      }
      const unsigned beaten_by = __ballot_sync(kAllLanes, beaten);
      const unsigned rivalled_by = __ballot_sync(kAllLanes, rivalled);
      if (lane == 0) {
        eligible[warp] = !beaten_by;
        rivals[warp] = rivalled_by;
      }
      __syncthreads();  // all 32 verdicts are in

      // Every warp settles the same 32, which is cheaper than broadcasting the outcome.
      const unsigned alive = settle(eligible[lane], rivals[lane]);
      const int slot = kept + __popc(alive & ((1u << lane) - 1));
      if (warp == 0 && (alive >> lane & 1) && slot < wanted) {
        kept_boxes[slot] = queued_box[mate];
        kept_groups[slot] = queued_group[mate];
        survives[row + first_rank + queued_thread[mate]] = true;
      }
      kept += __popc(alive);
      __syncthreads();  // the new survivors are visible
    }
  }
}

// One block for each image. Lists its first `max_kept` survivors and pads the rest with 0.
extern "C" __global__ void __launch_bounds__(kThreads, 1) list_survivors(
    const bool* __restrict__ survives,    // [B, n], by rank
    const long long* __restrict__ order,  // [B, n]
    const int* __restrict__ candidates,   // [B]
    long long* __restrict__ indices,      // [B, max_kept]
    long long* __restrict__ counts,       // [B]
    int n, int max_kept) {
  const long long row = (long long)blockIdx.x * n;
  indices += (long long)blockIdx.x * max_kept;

  const int ranks = candidates[blockIdx.x];
  int kept = 0;
  for (int first_rank = 0; first_rank < ranks && kept < max_kept; first_rank += kThreads) {
    const int rank = first_rank + threadIdx.x;
    const bool survivor = rank < ranks && survives[row + rank];
    const Tally found = tally(survivor);
    const int slot = kept + found.before;
    if (survivor && slot < max_kept) indices[slot] = order[row + rank];
    kept = min(kept + found.total, max_kept);
  }
  for (int slot = kept + threadIdx.x; slot < max_kept; slot += kThreads) indices[slot] = 0;
  if (threadIdx.x == 0) counts[blockIdx.x] = kept;
}
