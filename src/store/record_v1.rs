//! Reads a record of format 1. It is written as format 2 when it next changes.

use super::record::{Expendable, Intent, Owner, Record, Unsynced};

const HAS_IDENTITY: u8 = 1;
const HAS_OWNER: u8 = 2;
const HAS_INTENT: u8 = 4;
/// These three were stored as lost ranges that end before they start, with these bits in the start.
const IS_EPOCH: u64 = 1 << 63;
const IS_EXPENDABLE: u64 = 0b110 << 61;
const IS_DECLARER: u64 = 0b111 << 61;

pub fn decode(bytes: &[u8]) -> Option<Record> {
    fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
        rest.split_off(..N)?.try_into().ok()
    }
    let long = |rest: &mut &[u8]| take(rest).map(u64::from_le_bytes);
    let short = |rest: &mut &[u8]| take(rest).map(u32::from_le_bytes);
    let (&flags, mut rest) = bytes.split_first().filter(|(flags, _)| **flags < HAS_INTENT << 1)?;
    let (rest, mut record) = (&mut rest, Record::default());
    if flags & HAS_IDENTITY != 0 {
        record.identity = Some(long(rest)?);
    }
    if flags & HAS_OWNER != 0 {
        record.owner = Some(Owner { uid: short(rest)?, gid: short(rest)?, mode: short(rest)? });
    }
    if flags & HAS_INTENT != 0 {
        record.intent = Some(Some(Intent { keep: long(rest)?, size: long(rest)? }).filter(Intent::is_possible)?);
    }
    while !rest.is_empty() {
        match (long(rest)?, long(rest)?) {
            (start @ IS_DECLARER.., gid @ ..IS_EPOCH) => {
                record.expendable.as_mut()?.declarer = Some((start as u32, gid as u32));
            }
            (IS_EXPENDABLE, limit @ ..IS_EPOCH) => {
                record.expendable = Some(Expendable { limit: (limit > 0).then_some(limit), declarer: None });
            }
            (start @ IS_EPOCH.., synced_size @ ..IS_EPOCH) => {
                record.unsynced = Some(Unsynced { epoch: start as u32, synced_size });
            }
            (start, end) => record.lost.insert(start..end),
        }
    }
    Some(record)
}
