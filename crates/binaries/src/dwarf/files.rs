//! The files that a binary's DWARF is spread over: its own, dwz's supplement, and `.dwo` or `.dwp`.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gimli::{DebugLine, DwarfPackage, DwoId, RunTimeEndian, SectionId};

use super::unit::Unit;
use super::{Reader, Sections};
use crate::elf::Elf;
use crate::search::{self, path_of, with_suffix};
use crate::{Image, SearchOptions};

/// What names and ranges need. Other sections, the line tables among them, stay compressed.
const NEEDED: [SectionId; 9] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

pub(super) struct Files {
    /// Whether more than [`NEEDED`] is loaded.
    pub has_all_sections: bool,
    main: Arc<Elf>,
    supplement: Option<Elf>,
    /// Where the binary itself is on this machine.
    binary: PathBuf,
    options: Arc<SearchOptions>,
    byte_order: RunTimeEndian,
    package: OnceLock<Option<Elf>>,
    /// Each skeleton unit's `.dwo`, by unit number.
    objects: OnceLock<Vec<OnceLock<Option<Box<Elf>>>>>,
}

impl Files {
    pub(super) fn find(image: &Image) -> Option<Self> {
        let main = image.dwarf_file()?.clone();
        Some(Self {
            has_all_sections: false,
            supplement: find_supplement(&main, &image.options),
            main,
            binary: image.options.rooted(&image.path),
            options: image.options.clone(),
            byte_order: image.byte_order(),
            package: OnceLock::new(),
            objects: OnceLock::new(),
        })
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.main.is_damaged()
    }

    pub(super) fn sections(&self) -> Sections<'_> {
        let mut sections = self.load(&self.main, |id| Some(id.name()));
        if let Some(supplement) = &self.supplement {
            sections.set_sup(self.load(supplement, |id| Some(id.name())));
        }
        sections
    }

    pub(super) fn debug_line(&self) -> DebugLine<Reader<'_>> {
        self.reader(&self.main, Some(".debug_line")).into()
    }

    fn reader<'a>(&self, elf: &'a Elf, name: Option<&str>) -> Reader<'a> {
        Reader::new(name.and_then(|name| elf.data_of(name)).unwrap_or_default(), self.byte_order)
    }

    fn load<'a>(&self, elf: &'a Elf, name: impl Fn(SectionId) -> Option<&'static str>) -> Sections<'a> {
        let is_wanted = |id| self.has_all_sections || NEEDED.contains(&id);
        let section = |id| Ok::<_, Infallible>(self.reader(elf, name(id).filter(|_| is_wanted(id))));
        let Ok(sections) = Sections::load(section);
        sections
    }

    /// The unit that a skeleton stands for, which is the `number`th of `count`.
    pub(super) fn split_unit<'a>(
        &'a self,
        skeleton: &Unit<'a>,
        number: usize,
        count: usize,
    ) -> Option<Unit<'a>> {
        let id = skeleton.header.dwo_id?;
        let sections = self.in_package(id, skeleton).or_else(|| {
            let objects = self.objects.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect());
            let object = objects[number].get_or_init(|| self.find_object(skeleton).map(Box::new)).as_ref()?;
            let mut sections = self.load(object, SectionId::dwo_name);
            sections.make_dwo(&skeleton.sections);
            Some(sections)
        })?;
        let sections = Arc::new(sections);
        let mut units =
            sections.units().map_while(Result::ok).filter_map(|header| Unit::new(&sections, header));
        // The id differs if the object has been compiled again since the link.
        let mut unit = units.find(|unit| unit.header.dwo_id == Some(id))?;
        unit.header.copy_relocated_attributes(&skeleton.header);
        Some(unit)
    }

    fn in_package<'a>(&'a self, id: DwoId, skeleton: &Unit<'a>) -> Option<Sections<'a>> {
        let open = || {
            [&self.binary, &self.main.path].iter().find_map(|path| Elf::open(&with_suffix(path, ".dwp")).ok())
        };
        let elf = self.package.get_or_init(open).as_ref()?;
        // The index points into every section, so none can be left out.
        let section = |id: SectionId| Ok::<_, gimli::Error>(self.reader(elf, id.dwo_name()));
        DwarfPackage::load(section, self.reader(elf, None)).ok()?.find_cu(id, &skeleton.sections).ok()?
    }

    fn find_object(&self, skeleton: &Unit<'_>) -> Option<Elf> {
        let name = path_of(skeleton.string(skeleton.header.dwo_name().ok()??)?);
        let built = path_of(skeleton.header.comp_dir.map_or(&[], |folder| folder.slice())).join(name);
        let beside = self.binary.with_file_name(name.file_name()?);
        [self.options.rooted(built), beside].iter().find_map(|path| Elf::open(path).ok())
    }
}

fn find_supplement(main: &Elf, options: &SearchOptions) -> Option<Elf> {
    let (name, build_id) = main.alt_link()?;
    let name = path_of(name);
    // A relative name starts from the debug file's real folder, not from a link to it.
    let relative = || Some(main.path.canonicalize().ok()?.parent()?.join(name));
    let named = if name.is_absolute() { Some(options.rooted(name)) } else { relative() };
    search::builds(named.into_iter().chain([options.packaged(build_id)]), build_id).next()
}
