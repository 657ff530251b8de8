//! The cuFile pipeline. A transfer is cut into pieces and shared among lanes, each a thread with its own stream and
//! staging buffer, so the drives have several requests queued while other lanes copy on the device.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;

use super::cuda::{Context, DeviceMemory, Stream};
use super::cufile::{Buffer, Cufile, File, OrderedStream, REQUEST_SIZE};
use crate::base::error::{Error, Result};
use crate::gpu::protocol::Span;
use crate::gpu::route::Direction;

const LANES: usize = 8;

/// The client's memory, and how cuFile reaches it.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Staged(&'a DeviceMemory),
    Direct(&'a Buffer<DeviceMemory>),
}

pub struct Transfer<'a> {
    pub direction: Direction,
    pub files: &'a [File],
    pub target: Target<'a>,
    /// Whether cuFile has read or written anything yet.
    pub begun: AtomicBool,
}

struct Lane {
    ordered: Option<OrderedStream>,
    stream: Arc<Stream>,
    staging: Buffer<DeviceMemory>,
}

pub struct Lanes {
    context: &'static Context,
    lanes: Vec<Lane>,
}

impl Lanes {
    pub fn new(context: &'static Context, cufile: &'static Cufile) -> Result<Self> {
        let lane = |_| {
            let staging = cufile.register_buffer(Arc::new(context.allocate(REQUEST_SIZE)?))?;
            Ok(Lane { ordered: None, stream: Arc::new(context.stream()?), staging })
        };
        Ok(Self { context, lanes: (0..LANES).map(lane).collect::<Result<_>>()? })
    }

    /// Switches every lane to cuFile's stream-ordered calls, or none.
    pub fn order_by_stream(&mut self, cufile: &Cufile) -> Result<()> {
        let streams: Result<Vec<_>> =
            self.lanes.iter().map(|lane| cufile.register_stream(lane.stream.clone())).collect();
        self.lanes.iter_mut().zip(streams?).for_each(|(lane, stream)| lane.ordered = Some(stream));
        Ok(())
    }

    pub fn run(&self, transfer: &Transfer, spans: &[Span]) -> Result<()> {
        let pieces: Vec<Span> = spans.iter().copied().flat_map(cut).collect();
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let work = |lane: &Lane| {
            let mut remaining = std::iter::from_fn(|| pieces.get(next.fetch_add(1, Relaxed)));
            let mut wanted = remaining.by_ref().take_while(|_| failure.get().is_none());
            let outcome =
                self.context.make_current().and_then(|()| wanted.try_for_each(|piece| lane.carry(transfer, piece)));
            if let Err(error) = outcome {
                _ = failure.set(error);
            }
        };
        thread::scope(|scope| {
            for lane in self.lanes.iter().take(pieces.len()).skip(1) {
                // If a thread cannot start, the others take its share.
                _ = thread::Builder::new().spawn_scoped(scope, || work(lane));
            }
            work(&self.lanes[0]);
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

fn cut(span: Span) -> impl Iterator<Item = Span> {
    (0..span.len).step_by(REQUEST_SIZE as usize).map(move |skip| Span {
        file: span.file,
        file_offset: span.file_offset + skip,
        gpu_offset: span.gpu_offset + skip,
        len: REQUEST_SIZE.min(span.len - skip),
    })
}

impl Lane {
    fn carry(&self, transfer: &Transfer, piece: &Span) -> Result<()> {
        let file =
            transfer.files.get(piece.file).ok_or_else(|| Error::io("a backing file did not reach the worker"))?;
        let file_io = |buffer| {
            let progress = || transfer.begun.store(true, Relaxed);
            file.transfer(piece.file_offset, buffer, piece.len, self.ordered.as_ref(), progress)
        };
        let staging = (self.staging.memory(), 0);
        match (transfer.target, transfer.direction) {
            (Target::Direct(client), _) => file_io((client, piece.gpu_offset)),
            (Target::Staged(client), Direction::ToGpu) => {
                // Queueing the copy behind an unfinished read would, if that failed, deliver another client's bytes.
                file_io((&self.staging, 0))?;
                self.stream.copy_on_device(staging, (client, piece.gpu_offset), piece.len)?;
                self.stream.synchronize()
            }
            (Target::Staged(client), Direction::FromGpu) => {
                self.stream.copy_on_device((client, piece.gpu_offset), staging, piece.len)?;
                if self.ordered.is_none() {
                    self.stream.synchronize()?;
                }
                file_io((&self.staging, 0))
            }
        }
    }
}
