//! Reading a whole file past any damage, for `check` and `export`.

use std::sync::Arc;

use super::Volume;
use crate::base::error::Result;
use crate::base::ranges::{Ranges, Span, cut, length};
use crate::base::task;
use crate::cache::CachedFile;
use crate::engine::{PAGE, Requester};
use crate::store::Entry;

#[derive(Clone, Copy, PartialEq)]
pub enum LostRanges {
    Skip,
    /// Hand over whatever the drive holds for them.
    Salvage,
}

/// Hands `take` each piece of a file that is neither a hole nor lost, and gives the ranges that
/// are lost or unreadable.
pub fn read_out(
    volume: &Volume,
    entry: &Arc<Entry>,
    lost: LostRanges,
    mut take: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<Ranges> {
    let file = volume.cache.open(entry)?;
    let (whole, block, reach) = (0..file.stored.size(), volume.cache.block_size(), volume.cache.holding_limit());
    let mut bad = file.stored.unreadable();
    for part in file.stored.occupied(&whole).iter() {
        for piece in bad.gaps(&part).iter().flat_map(|gap| cut(gap, block)) {
            task::scope(|| {
                volume.cache.start_reading(&file, &(piece.start..part.end.min(piece.start + reach)), Requester::DAEMON)
            });
            if read_piece(volume, &file, &piece, &mut take)? {
                continue;
            }
            for page in cut(&piece, PAGE) {
                if !read_piece(volume, &file, &page, &mut take)? {
                    bad.insert(page);
                }
            }
        }
    }
    for piece in bad.iter().filter(|_| lost == LostRanges::Salvage).flat_map(|span| cut(&span, block)) {
        let mut bytes = vec![0; length(&piece) as usize];
        if file.stored.read_unchecked(piece.start, &mut bytes).is_ok() {
            take(piece.start, &bytes)?;
        }
    }
    Ok(bad)
}

/// False if it cannot be read. Only `take` can make it fail.
fn read_piece(
    volume: &Volume,
    file: &Arc<CachedFile>,
    piece: &Span,
    take: &mut impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<bool> {
    let mut taken = Ok(());
    let is_read = file.stored.check_intact(piece).is_ok()
        && task::block_on(
            volume.cache.read_each(file, piece, Requester::DAEMON, |offset, bytes| taken = take(offset, bytes)),
        )
        .is_ok();
    taken.map(|()| is_read)
}
