//! The cuFile pipeline. Transfers are cut into pieces and share the channels, each a stream with a staging buffer, so
//! the drives have several requests queued while other channels copy on the device.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{iter, thread};

use super::cuda::{CudaContext, DeviceMemory, Stream};
use super::cufile::{Cufile, CufileBuffer, File, REQUEST_SIZE};
use super::cufile_stream::{CallQueue, OrderedStream};
use crate::base::error::{Error, Result};
use crate::gpu::protocol::FileExtent;
use crate::gpu::resource_pool::ResourcePool;
use crate::gpu::route::CopyDirection;

const CHANNELS: usize = 8;
/// Stream-ordered calls on one channel before it is waited for.
const QUEUE_DEPTH: usize = 8;

/// The client's memory, and how cuFile reaches it.
#[derive(Clone, Copy)]
pub enum ClientMemory<'a> {
    Staged(&'a DeviceMemory),
    Direct(&'a CufileBuffer<DeviceMemory>),
}

pub struct CufileTransfer<'a> {
    pub direction: CopyDirection,
    pub files: &'a [Arc<File>],
    pub target: ClientMemory<'a>,
}

struct Channel {
    ordered: Option<OrderedStream>,
    stream: Arc<Stream>,
    staging: CufileBuffer<DeviceMemory>,
}

pub struct Pipeline {
    context: &'static CudaContext,
    channels: ResourcePool<Channel>,
    pub is_stream_ordered: bool,
}

impl Pipeline {
    /// With `stream_flags`, it uses stream-ordered calls if it can.
    pub fn new(
        context: &'static CudaContext,
        cufile: &'static Cufile,
        stream_flags: Option<u32>,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let channel = |_| {
            let staging = cufile.register_buffer(Arc::new(context.allocate(REQUEST_SIZE)?))?;
            let stream = Arc::new(context.stream()?);
            let complain = |error: &Error| notices.push(format!("--cufile-stream has no effect: {error}"));
            let ordered = stream_flags.map(|flags| OrderedStream::register(cufile, stream.clone(), flags));
            Ok(Channel { ordered: ordered.transpose().inspect_err(complain).ok().flatten(), stream, staging })
        };
        let channels: Vec<_> = (0..CHANNELS).map(channel).collect::<Result<_>>()?;
        let is_stream_ordered = channels.iter().all(|channel| channel.ordered.is_some());
        Ok(Self { context, channels: ResourcePool::new(channels), is_stream_ordered })
    }

    /// Whatever the outcome, nothing of the transfer is left queued on a context that still works.
    pub fn run(&self, transfer: &CufileTransfer, extents: &[FileExtent]) -> Result<()> {
        let pieces: Vec<FileExtent> = extents.iter().copied().flat_map(cut).collect();
        if self.is_stream_ordered {
            self.run_on_streams(transfer, &pieces)
        } else {
            self.run_on_threads(transfer, &pieces)
        }
    }

    fn run_on_threads(&self, transfer: &CufileTransfer, pieces: &[FileExtent]) -> Result<()> {
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let work = || {
            let remaining = iter::from_fn(|| pieces.get(next.fetch_add(1, Relaxed)));
            let mut wanted = remaining.take_while(|_| failure.get().is_none());
            let move_piece = |piece| self.channels.take_blocking().move_now(transfer, piece);
            if let Err(error) = self.context.make_current().and_then(|()| wanted.try_for_each(move_piece)) {
                _ = failure.set(error);
            }
        };
        thread::scope(|scope| {
            for _ in 1..pieces.len().min(CHANNELS) {
                // If a thread cannot start, the others take its share.
                _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Queues pieces on every channel that is free, and only then waits.
    fn run_on_streams(&self, transfer: &CufileTransfer, mut pieces: &[FileExtent]) -> Result<()> {
        while !pieces.is_empty() {
            let others = iter::from_fn(|| self.channels.try_take());
            let channels: Vec<_> = iter::once(self.channels.take_blocking()).chain(others).take(pieces.len()).collect();
            let round;
            (round, pieces) = pieces.split_at(pieces.len().min(channels.len() * QUEUE_DEPTH));
            let share_of = |index| round.iter().skip(index).step_by(channels.len());
            let mut queues: Vec<_> =
                channels.iter().filter_map(|channel| channel.ordered.as_ref()).map(OrderedStream::queue).collect();
            let queued = iter::zip(&channels, &mut queues)
                .enumerate()
                .try_for_each(|(index, (channel, queue))| channel.enqueue(queue, transfer, share_of(index)));
            let moved: Vec<_> = queues.into_iter().map(CallQueue::finish).collect();
            queued?;
            for (index, (channel, moved)) in iter::zip(&channels, moved).enumerate() {
                let mut short = iter::zip(share_of(index), moved?).filter(|(piece, moved)| *moved != piece.len);
                short.try_for_each(|(piece, _)| channel.move_now(transfer, piece))?;
            }
        }
        Ok(())
    }
}

fn cut(extent: FileExtent) -> impl Iterator<Item = FileExtent> {
    (0..extent.len).step_by(REQUEST_SIZE as usize).map(move |skip| FileExtent {
        file: extent.file,
        file_offset: extent.file_offset + skip,
        gpu_offset: extent.gpu_offset + skip,
        len: REQUEST_SIZE.min(extent.len - skip),
    })
}

impl<'a> CufileTransfer<'a> {
    fn file_of(&self, piece: &FileExtent) -> Result<&'a File> {
        self.files.get(piece.file).map(Arc::as_ref).ok_or_else(|| Error::io("a backing file did not reach the worker"))
    }
}

impl Channel {
    fn move_now(&self, transfer: &CufileTransfer, piece: &FileExtent) -> Result<()> {
        let file = transfer.file_of(piece)?;
        let file_io = |buffer| file.transfer(piece.file_offset, buffer, piece.len);
        let copy = |from, to| self.stream.copy_on_device(from, to, piece.len).and_then(|()| self.stream.synchronize());
        let staging = (self.staging.memory(), 0);
        match (transfer.target, transfer.direction) {
            (ClientMemory::Direct(client), _) => file_io((client, piece.gpu_offset)),
            (ClientMemory::Staged(client), CopyDirection::ToGpu) => {
                file_io((&self.staging, 0)).and_then(|()| copy(staging, (client, piece.gpu_offset)))
            }
            (ClientMemory::Staged(client), CopyDirection::FromGpu) => {
                copy((client, piece.gpu_offset), staging).and_then(|()| file_io((&self.staging, 0)))
            }
        }
    }

    fn enqueue<'a>(
        &'a self,
        queue: &mut CallQueue<'a>,
        transfer: &CufileTransfer<'a>,
        mut pieces: impl Iterator<Item = &'a FileExtent>,
    ) -> Result<()> {
        let staging = (self.staging.memory(), 0);
        if let (ClientMemory::Staged(_), CopyDirection::ToGpu) = (transfer.target, transfer.direction) {
            // The copy behind a read runs even if the read fails, and must not deliver another client's bytes.
            self.stream.fill_with_zeros(staging.0)?;
        }
        pieces.try_for_each(|piece| {
            let file = (transfer.file_of(piece)?, piece.file_offset);
            let mut file_io = |buffer| queue.push(file, buffer, piece.len);
            let copy = |from, to| self.stream.copy_on_device(from, to, piece.len);
            match (transfer.target, transfer.direction) {
                (ClientMemory::Direct(client), _) => file_io((client, piece.gpu_offset)),
                (ClientMemory::Staged(client), CopyDirection::ToGpu) => {
                    file_io((&self.staging, 0)).and_then(|()| copy(staging, (client, piece.gpu_offset)))
                }
                (ClientMemory::Staged(client), CopyDirection::FromGpu) => {
                    copy((client, piece.gpu_offset), staging).and_then(|()| file_io((&self.staging, 0)))
                }
            }
        })
    }
}
