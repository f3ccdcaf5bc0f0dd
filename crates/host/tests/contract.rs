//! What the recorder believes of a kernel, checked on the running one and on the fake.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use ferf_abi::sideband::Comm;
use ferf_abi::{
    Attr, AttrFlags, ByteOrder, Counters, EventType, ReadFormat, Reader, Records, SampleId, Sideband,
};
use ferf_host::fake::Fake;
use ferf_host::{Control, Errno, Handle, Host, Linux, Ring, Stop, Subject, machine};

enum Kernel {
    Real(Arc<dyn Host>),
    Fake(Arc<Fake>),
}

/// A disabled event that records changes of name.
fn attr() -> Attr {
    let flags = AttrFlags::DISABLED | AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_HV | AttrFlags::COMM;
    Attr { kind: EventType::SOFTWARE, config: 9, flags, read_format: ReadFormat::ID, ..Default::default() }
}

impl Kernel {
    fn host(&self) -> Arc<dyn Host> {
        match self {
            Self::Real(host) => host.clone(),
            Self::Fake(fake) => fake.clone(),
        }
    }

    fn open(&self, attr: &Attr) -> Result<Handle, Errno> {
        Handle::open(&self.host(), attr, &Subject::Thread(0), None, None)
    }

    /// Makes the kernel write one record for the event.
    fn rename(&self, event: &Handle, name: &str) {
        let Self::Fake(fake) = self else { return fs::write("/proc/thread-self/comm", name).unwrap() };
        let (comm, mut record) = (Comm { pid: 1, tid: 1, name: name.as_bytes(), is_exec: false }, Vec::new());
        assert!(Sideband::Comm(comm).write(&SampleId::default(), &attr(), ByteOrder::NATIVE, &mut record));
        fake.emit(event.descriptor(), &record);
    }
}

fn on_both(check: impl Fn(&Kernel)) {
    check(&Kernel::Fake(Fake::new("0-1")));
    let real = Kernel::Real(Arc::new(Linux::from_environment()));
    match real.open(&attr()) {
        Ok(_) => check(&real),
        Err(errno) => ferf_testkit::skip(&format!("the kernel allows no events: {errno}")),
    }
}

fn names(ring: &mut Ring) -> Vec<String> {
    let mut buffer = Vec::new();
    let len = ring.drain(&mut buffer, 0);
    let name = |(_, record)| match Sideband::parse(&record).unwrap() {
        Some(Sideband::Comm(comm)) => Some(String::from_utf8(comm.name.to_vec()).unwrap()),
        _ => None,
    };
    Records::new(&buffer[..len], ByteOrder::NATIVE).filter_map(name).collect()
}

#[test]
fn records_cross_the_end_of_the_ring_whole() {
    on_both(|kernel| {
        let event = kernel.open(&attr()).unwrap();
        let mut ring = event.map_ring(1).unwrap();
        event.control(Control::Enable).unwrap();
        // Records of 24 bytes do not divide a page, so they are cut at every possible place.
        for round in 0..300 {
            let sent: Vec<_> = (0..37).map(|index| format!("{round}.{index}")).collect();
            sent.iter().for_each(|name| kernel.rename(&event, name));
            assert_eq!(names(&mut ring), sent);
        }
    });
}

#[test]
fn only_an_enabled_event_writes_and_it_can_share_a_ring() {
    on_both(|kernel| {
        let (owner, event) = (kernel.open(&attr()).unwrap(), kernel.open(&attr()).unwrap());
        assert_ne!(owner.id(), event.id());
        assert_eq!(event.control(Control::OutputTo(owner.descriptor())), Err(Errno::INVAL));
        let mut ring = owner.map_ring(1).unwrap();
        event.control(Control::OutputTo(owner.descriptor())).unwrap();
        for (name, next) in
            [("before", Control::Enable), ("during", Control::Disable), ("after", Control::Enable)]
        {
            kernel.rename(&event, name);
            event.control(next).unwrap();
        }
        assert_eq!(names(&mut ring), ["during"]);
    });
}

#[test]
fn a_full_ring_keeps_the_oldest_and_counts_the_rest() {
    on_both(|kernel| {
        let attr = Attr { read_format: ReadFormat::ID | ReadFormat::LOST, ..attr() };
        let Ok(event) = kernel.open(&attr) else {
            return ferf_testkit::skip("the kernel keeps no count of losses");
        };
        let mut ring = event.map_ring(1).unwrap();
        event.control(Control::Enable).unwrap();
        (0..5000).for_each(|index| kernel.rename(&event, &index.to_string()));
        let (kept, reading) = (names(&mut ring), event.read().unwrap());
        let counters =
            Counters::parse(&mut Reader::new(&reading, ByteOrder::NATIVE), attr.read_format).unwrap();
        let counter = counters.iter().next().unwrap();
        assert_eq!((kept[0].as_str(), counter.id, kept.len() as u64 + counter.lost), ("0", event.id(), 5000));
    });
}

#[test]
fn refusals_have_the_kernels_errnos() {
    on_both(|kernel| {
        let host = kernel.host();
        assert_eq!(kernel.open(&Attr { kind: EventType(9999), ..attr() }).err(), Some(Errno::NOENT));
        assert_eq!(kernel.open(&attr()).unwrap().map_ring(3).err(), Some(Errno::INVAL));
        assert_eq!(host.read("/proc/no-such-file").unwrap_err().kind(), std::io::ErrorKind::NotFound);
        assert!(!machine::online_cpus(&*host).is_empty());
        assert!(host.list(machine::PMU_FOLDER).unwrap().contains(&"software".into()));
    });
}

#[test]
fn waiting_tells_when_a_thread_has_gone() {
    on_both(|kernel| {
        let (host, stop) = (kernel.host(), Stop::new().unwrap());
        let ((tell, told), (release, released)) =
            (std::sync::mpsc::channel(), std::sync::mpsc::channel::<()>());
        let thread = thread::spawn(move || {
            tell.send(fs::read_link("/proc/thread-self").unwrap()).unwrap();
            released.recv().unwrap_err();
        });
        let tid = told.recv().unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap();
        let event = Handle::open(&host, &attr(), &Subject::Thread(tid), None, None).unwrap();
        let _ring = event.map_ring(1).unwrap();
        assert_eq!(host.wait(&[event.descriptor()], &stop, Duration::ZERO), [false]);
        drop(release);
        thread.join().unwrap();
        if let Kernel::Fake(fake) = kernel {
            fake.exit(tid);
        }
        assert_eq!(host.wait(&[event.descriptor()], &stop, Duration::from_secs(60)), [true]);
        assert_eq!(Handle::open(&host, &attr(), &Subject::Thread(tid), None, None).err(), Some(Errno::SRCH));
    });
}

/// No event here has an AUX ring or a filter, but the kernel says so only to a request that is well formed.
#[test]
fn the_running_kernel_understands_requests_for_an_aux_ring_and_a_filter() {
    let Ok(event) = Kernel::Real(Arc::new(Linux::from_environment())).open(&attr()) else {
        return ferf_testkit::skip("events cannot be opened");
    };
    let _ring = event.map_ring(2).unwrap();
    let refusal = |pages, is_overwritten| event.map_aux(2, pages, is_overwritten).err();
    assert_eq!([refusal(4, false), refusal(4, true)], [Some(Errno::OPNOTSUPP); 2]);
    assert_eq!(refusal(3, false), Some(Errno::INVAL));
    assert_eq!(event.set_filter("filter 0x1000/0x10"), Err(Errno::INVAL));
}
