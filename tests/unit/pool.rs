//! The pool's allocator, and its frames under the kernel's real reclaim.

use super::*;
use crate::engine::PAGE;

const BLOCK: usize = 64 << 10;

impl Pool {
    /// Has the kernel take the offered pages among `range`, as it does when it is short of memory.
    pub fn page_out(&self, range: Range<usize>) {
        let start = self.mapping().pointer(range.start, range.len());
        // SAFETY: the kernel may do this by itself at any time.
        assert_eq!(unsafe { libc::madvise(start.cast(), range.len(), libc::MADV_PAGEOUT) }, 0);
    }
}

/// A core of one block, and four frames of two. Pages that another core has just touched are not reclaimed at once, so
/// the test keeps to one core.
fn offering_pool() -> Arc<Pool> {
    let mut here = rustix::thread::CpuSet::new();
    here.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &here).unwrap();
    let block = BLOCK as u64;
    let shape =
        PoolShape { block_size: block, core: block, frame_size: 2 * block, ceiling: 9 * block, offers_frames: true };
    Pool::new(shape, &Notices::default()).unwrap()
}

#[test]
fn small_buffers_share_a_block_and_merge_back() {
    let pool = Pool::new(PoolShape::only_core(2 * BLOCK as u64, BLOCK as u64), &Notices::default()).unwrap();
    let mut small: Vec<Buffer> = std::iter::from_fn(|| pool.allocate(100)).collect();
    assert_eq!(small.len(), 32);
    small.iter_mut().enumerate().for_each(|(index, buffer)| buffer.fill(index as u8));
    assert!(small.iter().enumerate().all(|(index, buffer)| buffer.iter().all(|&byte| byte == index as u8)));
    fastrand::Rng::with_seed(1).shuffle(&mut small);
    drop(small);
    let whole: Vec<Buffer> = std::iter::from_fn(|| pool.allocate(BLOCK)).collect();
    assert_eq!(whole.len(), 2);
}

#[test]
fn a_taken_page_is_noticed_wherever_its_only_byte_was() {
    for at in [0, 7, 4095, 4096, 3 * 4096 + 192, BLOCK - 1] {
        for is_taken in [false, true] {
            let pool = offering_pool();
            let (_core, mut buffer) = (pool.allocate(BLOCK), pool.allocate(BLOCK).unwrap());
            buffer.fill(0);
            buffer[at] = 1;
            let (expected, page) = (buffer.to_vec(), buffer.pool_offset() + at / PAGE as usize * PAGE as usize);
            let parked = buffer.park((0, 0));
            pool.offer_all();
            if is_taken {
                pool.page_out(page..page + PAGE as usize);
            }
            let (buffer, is_intact) = parked.unpark();
            assert_eq!((is_intact, *buffer == *expected), (!is_taken, !is_taken), "{at}");
        }
    }
}

#[test]
fn a_frame_is_safe_once_any_of_its_buffers_is_in_use() {
    let pool = offering_pool();
    let mut buffers: Vec<Buffer> = std::iter::from_fn(|| pool.allocate(BLOCK)).collect();
    buffers.iter_mut().for_each(|buffer| buffer.fill(7));
    let mut parked: Vec<_> = buffers.into_iter().map(|buffer| buffer.park((0, 0))).collect();
    pool.offer_all();
    let (unparked, _) = parked.remove(1).unpark();
    drop(parked.pop());
    let mut reused = pool.allocate(BLOCK).unwrap();
    pool.offer_all();
    pool.page_out(BLOCK..9 * BLOCK);
    assert!(unparked.iter().chain(reused.iter()).all(|&byte| byte == 7));
    reused.fill(8);
    let survivors: Vec<bool> = parked.into_iter().map(|parked| parked.unpark().1).collect();
    assert_eq!(survivors, [true, true, false, false, false, false, true]);
}

#[test]
fn frames_are_taken_on_first_use_and_given_back_when_the_pool_shrinks() {
    let (pool, block) = (offering_pool(), BLOCK as u64);
    assert_eq!(pool.taken_bytes(), block);
    let mut buffers: Vec<Buffer> = std::iter::from_fn(|| pool.allocate(BLOCK)).collect();
    assert_eq!((buffers.len(), pool.taken_bytes()), (9, 9 * block));
    pool.set_limits(3 * block, u64::MAX);
    buffers.truncate(4);
    pool.release_empty_frames(pool.size());
    assert_eq!(pool.taken_bytes(), 5 * block);
    buffers.clear();
    pool.release_empty_frames(pool.size());
    assert_eq!((pool.taken_bytes(), pool.peak_taken_bytes(), pool.kept_bytes()), (3 * block, 9 * block, 2 * block));
    assert_eq!(std::iter::from_fn(|| pool.allocate(BLOCK)).collect::<Vec<_>>().len(), 3);
}
