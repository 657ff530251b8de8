//! One transfer between a range of a file and GPU memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, stream};

use super::import::{Extent, Import};
use super::route::{CopyDirection, GpuRoute};
use super::staging::{SLOTS, STAGING_SIZE};
use crate::base::error::Result;
use crate::base::ranges::{Ranges, Span, cut, length};
use crate::base::size::MIB;
use crate::base::task::run_all;
use crate::engine::{PAGE, Segment, SharedMemory};

/// One request to a GPU worker, which must finish within its time-out.
const CUFILE_BATCH: u64 = 256 * MIB;

/// The file's side of a transfer, which the volume keeps coherent.
pub trait FileRange {
    fn span(&self) -> &Span;

    /// The pages of `part` that another process may move straight to or from the backing files.
    fn external_pages(&self, part: &Span) -> Ranges;

    /// Readies some of those pages, and says where they lie.
    fn begin_external(&self, pages: &Span) -> impl Future<Output = Result<Vec<Segment>>> + Send;

    /// With no route, cuFile has failed, and the pages are moved again another way.
    fn end_external(&self, pages: &Ranges, outcome: &Result<Option<GpuRoute>>);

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

    /// cuFile takes the whole pages that are not cached, and host memory carries the rest and whatever cuFile fails
    /// to move. Gives the bytes of each route.
    pub async fn run(&self) -> Result<BTreeMap<GpuRoute, u64>> {
        let _turn = self.import.turn().await?;
        let mut routes = BTreeMap::from([(GpuRoute::Bounce, 0)]);
        for batch in cut(self.file.span(), CUFILE_BATCH) {
            let mut pages =
                if self.import.uses_cufile() { self.file.external_pages(&batch) } else { Ranges::default() };
            match self.move_by_cufile(&pages).await? {
                Some(route) => *routes.entry(route).or_default() += pages.total(),
                None => pages = Ranges::default(),
            }
            let rest: Vec<Span> = pages.gaps(&batch).iter().flat_map(|gap| cut(gap, STAGING_SIZE as u64)).collect();
            run_all(stream::iter(rest).map(|chunk| self.bounce(chunk)).buffer_unordered(SLOTS)).await?;
            *routes.entry(GpuRoute::Bounce).or_default() += length(&batch) - pages.total();
        }
        Ok(routes)
    }

    async fn move_by_cufile(&self, pages: &Ranges) -> Result<Option<GpuRoute>> {
        if pages.is_empty() {
            return Ok(None);
        }
        let mut extents = Vec::new();
        for span in pages.iter() {
            extents.extend(self.file.begin_external(&span).await?.into_iter().map(|segment| Extent {
                file: segment.file,
                file_offset: segment.offset,
                gpu_offset: self.gpu_offset(span.start) + segment.at as u64,
                len: segment.len as u64,
            }));
        }
        let outcome = self.import.transfer_file(self.direction, extents).await;
        let outcome = outcome.map(Some).or_else(|error| self.import.note_cufile_failure(error).map(|()| None));
        self.file.end_external(pages, &outcome);
        outcome
    }

    async fn bounce(&self, chunk: Span) -> Result<()> {
        let slot = self.import.staging_slot().await?;
        // The same offset within a page as in the file, so that whole pages need no copy on the host.
        let at = *slot + (chunk.start % PAGE) as usize;
        let copy = || self.import.copy(self.direction, at, self.gpu_offset(chunk.start), length(&chunk) as usize);
        if self.direction == CopyDirection::FromGpu {
            copy().await?;
        }
        self.file.move_staged(self.import.staging_memory(), at, &chunk).await?;
        if self.direction == CopyDirection::ToGpu {
            copy().await?;
        }
        Ok(())
    }
}
