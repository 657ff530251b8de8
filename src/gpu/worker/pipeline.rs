//! The cuFile pipeline. A transfer is cut into pieces and shared among channels, each a thread with its own stream and
//! staging buffer, so the drives have several requests queued while other channels copy on the device.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;

use super::cuda::{CudaContext, DeviceMemory, Stream};
use super::cufile::{Cufile, CufileBuffer, File, OrderedStream, REQUEST_SIZE};
use crate::base::error::{Error, Result};
use crate::gpu::protocol::FileExtent;
use crate::gpu::route::CopyDirection;

const CHANNELS: usize = 8;

/// The client's memory, and how cuFile reaches it.
#[derive(Clone, Copy)]
pub enum ClientMemory<'a> {
    Staged(&'a DeviceMemory),
    Direct(&'a CufileBuffer<DeviceMemory>),
}

pub struct CufileTransfer<'a> {
    pub direction: CopyDirection,
    pub files: &'a [File],
    pub target: ClientMemory<'a>,
    /// Whether cuFile has read or written anything yet.
    pub begun: AtomicBool,
}

struct Channel {
    ordered: Option<OrderedStream>,
    stream: Arc<Stream>,
    staging: CufileBuffer<DeviceMemory>,
}

pub struct Pipeline {
    context: &'static CudaContext,
    channels: Vec<Channel>,
}

impl Pipeline {
    pub fn new(context: &'static CudaContext, cufile: &'static Cufile) -> Result<Self> {
        let channel = |_| {
            let staging = cufile.register_buffer(Arc::new(context.allocate(REQUEST_SIZE)?))?;
            Ok(Channel { ordered: None, stream: Arc::new(context.stream()?), staging })
        };
        Ok(Self { context, channels: (0..CHANNELS).map(channel).collect::<Result<_>>()? })
    }

    /// Switches every channel to cuFile's stream-ordered calls, or none.
    pub fn order_by_stream(&mut self, cufile: &Cufile) -> Result<()> {
        let streams: Result<Vec<_>> =
            self.channels.iter().map(|channel| cufile.register_stream(channel.stream.clone())).collect();
        self.channels.iter_mut().zip(streams?).for_each(|(channel, stream)| channel.ordered = Some(stream));
        Ok(())
    }

    pub fn run(&self, transfer: &CufileTransfer, extents: &[FileExtent]) -> Result<()> {
        let pieces: Vec<FileExtent> = extents.iter().copied().flat_map(cut).collect();
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let work = |channel: &Channel| {
            let mut remaining = std::iter::from_fn(|| pieces.get(next.fetch_add(1, Relaxed)));
            let mut wanted = remaining.by_ref().take_while(|_| failure.get().is_none());
            let outcome =
                self.context.make_current().and_then(|()| wanted.try_for_each(|piece| channel.carry(transfer, piece)));
            if let Err(error) = outcome {
                _ = failure.set(error);
            }
        };
        thread::scope(|scope| {
            for channel in self.channels.iter().take(pieces.len()).skip(1) {
                // If a thread cannot start, the others take its share.
                _ = thread::Builder::new().spawn_scoped(scope, || work(channel));
            }
            work(&self.channels[0]);
        });
        failure.into_inner().map_or(Ok(()), Err)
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

impl Channel {
    fn carry(&self, transfer: &CufileTransfer, piece: &FileExtent) -> Result<()> {
        let file =
            transfer.files.get(piece.file).ok_or_else(|| Error::io("a backing file did not reach the worker"))?;
        let file_io = |buffer| {
            let progress = || transfer.begun.store(true, Relaxed);
            file.transfer(piece.file_offset, buffer, piece.len, self.ordered.as_ref(), progress)
        };
        let staging = (self.staging.memory(), 0);
        match (transfer.target, transfer.direction) {
            (ClientMemory::Direct(client), _) => file_io((client, piece.gpu_offset)),
            (ClientMemory::Staged(client), CopyDirection::ToGpu) => {
                // Queueing the copy behind an unfinished read would, if that failed, deliver another client's bytes.
                file_io((&self.staging, 0))?;
                self.stream.copy_on_device(staging, (client, piece.gpu_offset), piece.len)?;
                self.stream.synchronize()
            }
            (ClientMemory::Staged(client), CopyDirection::FromGpu) => {
                self.stream.copy_on_device((client, piece.gpu_offset), staging, piece.len)?;
                if self.ordered.is_none() {
                    self.stream.synchronize()?;
                }
                file_io((&self.staging, 0))
            }
        }
    }
}
