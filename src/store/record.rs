//! The few bytes kept beside a file: its identity, the intent to change it, and what it has lost.

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use crate::base::ranges::{EVERYTHING, Ranges, Span};

/// The first byte of a record. Format 1 has flags there, whose values are all smaller.
const FORMAT_MARK: u8 = 0x20;
/// Room for the mark, an identity, and a small file's intent and epoch.
const ROOM_BEFORE_SUMS: usize = 32;

/// The checksum of a page, as it is stored.
pub type Sum = [u8; 4];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    /// Permission, set-id and sticky bits.
    pub mode: u32,
}

impl Owner {
    pub(super) fn of(status: &Stat) -> Self {
        Self { uid: status.st_uid, gid: status.st_gid, mode: status.st_mode & 0o7777 }
    }
}

/// What a crash turns a file into: `size` bytes long, and lost from `keep` on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub keep: u64,
    pub size: u64,
}

impl Intent {
    pub fn is_possible(&self) -> bool {
        self.keep <= self.size && self.size <= i64::MAX as u64
    }
}

/// The file was changed in `epoch`, and not synced since.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unsynced {
    pub epoch: u32,
    /// The size that was last synced, if the file has only been appended to since. Otherwise zero.
    pub synced_size: u64,
}

impl Unsynced {
    /// What a power loss in that epoch turns a file of `size` bytes into.
    pub fn after_power_loss(self, size: u64) -> Intent {
        Intent { keep: self.synced_size, size: if self.synced_size > 0 { self.synced_size } else { size.max(1) } }
    }
}

/// The setting of a directory whose files may be deleted to make room.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expendable {
    /// In bytes, and not zero.
    pub limit: Option<u64>,
    /// The user and group whose rights bound what is deleted, unless that user may delete anything.
    pub declarer: Option<(u32, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// Names the file's stripes and its file of sums.
    pub identity: Option<u64>,
    /// Set where the backing file cannot carry the true owner and mode.
    pub owner: Option<Owner>,
    pub intent: Option<Intent>,
    pub unsynced: Option<Unsynced>,
    pub lost: Ranges,
    /// Holes of an expendable file that may stand where an evicted file of the same name had data.
    pub unwritten: Ranges,
    pub expendable: Option<Expendable>,
    /// The sums of a small file, which then has no file of sums.
    pub sums: Option<Vec<Sum>>,
}

/// A field's tag is its place in this list, so a new one goes last.
#[derive(Serialize, Deserialize)]
enum Field {
    Padding,
    Identity([u8; 8]),
    Owner(Owner),
    Intent(Intent),
    Unsynced(Unsynced),
    Lost(Span),
    Unwritten(Span),
    Expendable(Expendable),
    Sums(Vec<Sum>),
}

fn with_fields(bytes: Vec<u8>, fields: impl IntoIterator<Item = Field>) -> Vec<u8> {
    let add = |bytes, field| postcard::to_extend(&field, bytes).expect("a vector has room for any field");
    fields.into_iter().fold(bytes, add)
}

impl Record {
    /// Zeros may be appended to the result. Neighbouring ranges are merged until each kind has at most `most_ranges`.
    pub fn encode(&self, most_ranges: usize) -> Vec<u8> {
        let changing = [
            self.identity.map(|identity| Field::Identity(identity.to_le_bytes())),
            self.intent.map(Field::Intent),
            self.unsynced.map(Field::Unsynced),
        ];
        let mut bytes = with_fields(vec![FORMAT_MARK], changing.into_iter().flatten());
        if self.sums.is_some() {
            // With sums, a record may fill the inode. The padding keeps a later intent from pushing the record out into
            // a block of its own, which would fail on a full drive.
            bytes.resize(bytes.len().max(ROOM_BEFORE_SUMS), 0);
        }
        let (lost, unwritten) = (self.lost.coarsened(most_ranges), self.unwritten.coarsened(most_ranges));
        let lasting =
            [self.sums.clone().map(Field::Sums), self.owner.map(Field::Owner), self.expendable.map(Field::Expendable)];
        let ranges = lost.iter().map(Field::Lost).chain(unwritten.iter().map(Field::Unwritten));
        with_fields(bytes, lasting.into_iter().flatten().chain(ranges))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut record, mut rest) = (Self::default(), bytes.strip_prefix(&[FORMAT_MARK])?);
        while !rest.is_empty() {
            let field;
            (field, rest) = postcard::take_from_bytes(rest).ok()?;
            match field {
                Field::Padding => {}
                Field::Identity(identity) => record.identity = Some(u64::from_le_bytes(identity)),
                Field::Owner(owner) => record.owner = Some(owner),
                Field::Intent(intent) => record.intent = Some(Some(intent).filter(Intent::is_possible)?),
                Field::Unsynced(unsynced) => record.unsynced = Some(unsynced),
                Field::Lost(span) => record.lost.insert(span),
                Field::Unwritten(span) => record.unwritten.insert(span),
                Field::Expendable(setting) => record.expendable = Some(setting),
                Field::Sums(sums) => record.sums = Some(sums),
            }
        }
        Some(record)
    }

    /// A record that cannot be read may have held an intent, so its file is not trusted.
    pub fn unreadable() -> Self {
        Self { lost: EVERYTHING.into(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_has_the_bytes_that_the_format_states() {
        let record = Record {
            identity: Some(7),
            owner: Some(Owner { uid: 1, gid: 2, mode: 0o444 }),
            intent: Some(Intent { keep: 3, size: 300 }),
            unsynced: Some(Unsynced { epoch: 4, synced_size: 3 }),
            lost: Ranges::from_iter([0..1, 5..6]),
            unwritten: (8..9).into(),
            expendable: Some(Expendable { limit: Some(9), declarer: None }),
            sums: Some(vec![[1, 2, 3, 4]]),
        };
        let (bytes, padding) = (record.encode(2), "00".repeat(15));
        let fields = format!("20 010700000000000000 0303ac02 040403 {padding} 080101020304 020102a402 07010900");
        assert_eq!(hex::encode(&bytes), format!("{fields} 050001 050506 060809").replace(' ', ""));
        assert_eq!(Record::decode(&[&bytes[..], &[0; 3]].concat()), Some(record));
        assert_eq!(Record::decode(&bytes[..bytes.len() - 1]), None);
        assert_eq!(Record::decode(&[&bytes[..], &[9]].concat()), None, "an unknown field may be an intent");
    }

    #[test]
    fn a_small_files_intent_takes_no_more_room() {
        let committed = Record { identity: Some(u64::MAX), sums: Some(vec![[1; 4]; 7]), ..Record::default() };
        let changing = Record {
            intent: Some(Intent { keep: 1 << 18, size: 1 << 18 }),
            unsynced: Some(Unsynced { epoch: u32::MAX, synced_size: 1 << 18 }),
            ..committed.clone()
        };
        assert_eq!(changing.encode(1).len(), committed.encode(1).len());
    }
}
