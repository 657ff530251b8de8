//! One transfer between a range of a file and GPU memory.

use std::sync::Arc;

use futures::{StreamExt, stream};

use super::import::{Extent, Import};
use super::route::{CopyDirection, GpuRoute};
use super::staging::STAGING_SIZE;
use crate::base::error::Result;
use crate::base::ranges::{Ranges, Span, cut, length};
use crate::base::size::MIB;
use crate::base::task::run_all;
use crate::engine::{PAGE, Segment, SharedMemory};

/// One request to a GPU worker, which must finish within its time-out.
const CUFILE_BATCH: u64 = 256 * MIB;
const BOUNCES_IN_FLIGHT: usize = 4;

/// The file's side of a transfer, which the volume keeps coherent.
pub trait FileRange {
    fn span(&self) -> &Span;

    /// The pages that another process may move straight to or from the backing files.
    fn external_pages(&self) -> Span;

    /// Readies some of those pages, and says where they lie.
    fn begin_external(&self, pages: &Span) -> impl Future<Output = Result<Vec<Segment>>> + Send;

    /// With no route, cuFile declined, and the pages must be moved another way.
    fn end_external(&self, pages: &Span, outcome: &Result<Option<GpuRoute>>);

    /// Moves `span` to or from `memory`, which holds its first byte at `at`.
    fn move_staged(
        &self,
        memory: &Arc<SharedMemory>,
        at: usize,
        span: &Span,
    ) -> impl Future<Output = Result<()>> + Send;
}

pub struct GpuTransfer<'a, R> {
    pub file: &'a R,
    pub import: &'a Import,
    /// Where the range's first byte lies in the GPU allocation.
    pub at: u64,
    pub direction: CopyDirection,
}

impl<R: FileRange> GpuTransfer<'_, R> {
    fn gpu_offset(&self, file_offset: u64) -> u64 {
        self.at + (file_offset - self.file.span().start)
    }

    /// cuFile takes the whole pages if it can, and host memory carries the rest. Gives the bytes of each route.
    pub async fn run(&self) -> Result<Vec<(GpuRoute, u64)>> {
        let (span, mut done, mut route) = (self.file.span(), Ranges::default(), None);
        let pages = if self.import.uses_cufile() { self.file.external_pages() } else { 0..0 };
        for batch in cut(&pages, CUFILE_BATCH) {
            let extent = |segment: Segment| Extent {
                file: segment.file,
                file_offset: segment.offset,
                gpu_offset: self.gpu_offset(batch.start) + segment.at as u64,
                len: segment.len as u64,
            };
            let extents = self.file.begin_external(&batch).await?.into_iter().map(extent).collect();
            let outcome = self.import.transfer_file(self.direction, extents).await;
            self.file.end_external(&batch, &outcome);
            let Some(taken) = outcome? else { break };
            route = Some(taken);
            done.insert(batch);
        }
        let rest: Vec<Span> = done.gaps(span).iter().flat_map(|gap| cut(gap, STAGING_SIZE as u64)).collect();
        let bounces = stream::iter(rest).map(|chunk| self.bounce(chunk)).buffer_unordered(BOUNCES_IN_FLIGHT);
        run_all(bounces).await?;
        let by_cufile = route.map(|route| (route, done.total()));
        Ok(by_cufile.into_iter().chain([(GpuRoute::Bounce, length(span) - done.total())]).collect())
    }

    async fn bounce(&self, chunk: Span) -> Result<()> {
        let staging = self.import.staging().await?;
        // The same offset within a page as in the file, so that whole pages need no copy on the host.
        let (skip, len) = ((chunk.start % PAGE) as usize, length(&chunk) as usize);
        let copy = || self.import.copy(self.direction, &staging, skip, self.gpu_offset(chunk.start), len);
        if self.direction == CopyDirection::FromGpu {
            copy().await?;
        }
        self.file.move_staged(&staging.memory, staging.at + skip, &chunk).await?;
        if self.direction == CopyDirection::ToGpu {
            copy().await?;
        }
        Ok(())
    }
}
