//! libpmix's numbers and keys.

use std::ffi::CStr;

/// Defines groups of constants, and lists them for the test against the headers.
macro_rules! constants {
    ($($kind:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $kind = $value;)*)*

        #[cfg(test)]
        pub(super) const ALL: &[(&str, &dyn std::fmt::Debug)] = &[$($((stringify!($name), &$name),)*)*];
    };
}

constants! {
    // Statuses and events.
    i32 {
        PMIX_SUCCESS = 0,
        PMIX_ERROR = -1,
        PMIX_ERR_UNPACK_FAILURE = -20,
        PMIX_ERR_TIMEOUT = -24,
        PMIX_ERR_UNREACH = -25,
        PMIX_ERR_BAD_PARAM = -27,
        PMIX_ERR_OUT_OF_RESOURCE = -29,
        PMIX_ERR_INVALID_NAMESPACE = -44,
        PMIX_ERR_NOT_FOUND = -46,
        PMIX_ERR_NOT_SUPPORTED = -47,
        PMIX_ERR_DUPLICATE_KEY = -53,
        PMIX_ERR_LOST_CONNECTION = -61,
        PMIX_OPERATION_SUCCEEDED = -157,
        PMIX_ERR_JOB_FAILED_TO_LAUNCH = -181,
        PMIX_ERR_PROC_TERM_WO_SYNC = -200,
        PMIX_EVENT_ACTION_COMPLETE = -334,
    }
    // The types of values.
    i32 {
        PMIX_UNDEF = 0,
        PMIX_BOOL = 1,
        PMIX_STRING = 3,
        PMIX_SIZE = 4,
        PMIX_INT = 6,
        PMIX_INT8 = 7,
        PMIX_INT16 = 8,
        PMIX_INT32 = 9,
        PMIX_INT64 = 10,
        PMIX_UINT = 11,
        PMIX_UINT8 = 12,
        PMIX_UINT16 = 13,
        PMIX_UINT32 = 14,
        PMIX_UINT64 = 15,
        PMIX_TIME = 19,
        PMIX_STATUS = 20,
        PMIX_VALUE = 21,
        PMIX_PROC = 22,
        PMIX_INFO = 24,
        PMIX_BYTE_OBJECT = 27,
        PMIX_PERSIST = 30,
        PMIX_DATA_ARRAY = 39,
        PMIX_PROC_RANK = 40,
        PMIX_COMPRESSED_STRING = 42,
        PMIX_ENVAR = 46,
    }
    // Ranks with a meaning of their own.
    u32 {
        PMIX_RANK_VALID = u32::MAX - 50,
        PMIX_RANK_WILDCARD = u32::MAX - 1,
    }
    // The flags of a directive.
    u32 {
        PMIX_INFO_REQD = 1,
        PMIX_INFO_REQD_PROCESSED = 4,
    }
    // What is done to a group.
    u32 {
        PMIX_GROUP_CONSTRUCT = 0,
        PMIX_GROUP_DESTRUCT = 1,
    }
    // How long a name is published, and how far an event goes.
    u8 {
        PMIX_PERSIST_FIRST_READ = 1,
        PMIX_RANGE_RM = 1,
        PMIX_RANGE_LOCAL = 2,
        PMIX_RANGE_NAMESPACE = 3,
        PMIX_RANGE_PROC_LOCAL = 7,
    }
    // The lengths of names, without their NUL.
    usize {
        PMIX_MAX_NSLEN = 255,
        PMIX_MAX_KEYLEN = 511,
    }
    // Keys.
    &CStr {
        PMIX_ADD_HOST = c"pmix.addhost",
        PMIX_ADD_HOSTFILE = c"pmix.addhostfile",
        PMIX_ANL_MAP = c"pmix.anlmap",
        PMIX_APPLDR = c"pmix.aldr",
        PMIX_APPNUM = c"pmix.appnum",
        PMIX_APP_ARGV = c"pmix.app.argv",
        PMIX_APP_INFO_ARRAY = c"pmix.app.arr",
        PMIX_APP_RANK = c"pmix.apprank",
        PMIX_APP_SIZE = c"pmix.app.size",
        PMIX_BINDTO = c"pmix.bindto",
        PMIX_COLLECT_DATA = c"pmix.collect",
        PMIX_CPUSET = c"pmix.cpuset",
        PMIX_EVENT_AFFECTED_PROC = c"pmix.evproc",
        PMIX_EVENT_DO_NOT_CACHE = c"pmix.evnocache",
        PMIX_EVENT_NON_DEFAULT = c"pmix.evnondef",
        PMIX_GLOBAL_RANK = c"pmix.grank",
        PMIX_GROUP_ASSIGN_CONTEXT_ID = c"pmix.grp.actxid",
        PMIX_GROUP_CONTEXT_ID = c"pmix.grp.ctxid",
        PMIX_GROUP_ID = c"pmix.grp.id",
        PMIX_GROUP_LOCAL_ONLY = c"pmix.grp.lcl",
        PMIX_GROUP_MEMBERSHIP = c"pmix.grp.mbrs",
        PMIX_HOST = c"pmix.host",
        PMIX_HOSTFILE = c"pmix.hostfile",
        PMIX_HOSTNAME = c"pmix.hname",
        PMIX_JOBID = c"pmix.jobid",
        PMIX_JOB_NUM_APPS = c"pmix.job.napps",
        PMIX_JOB_SIZE = c"pmix.job.size",
        PMIX_LOCALITY_STRING = c"pmix.locstr",
        PMIX_LOCALLDR = c"pmix.lldr",
        PMIX_LOCAL_PEERS = c"pmix.lpeers",
        PMIX_LOCAL_RANK = c"pmix.lrank",
        PMIX_LOCAL_SIZE = c"pmix.local.size",
        PMIX_LOG_STDERR = c"pmix.log.stderr",
        PMIX_LOG_STDOUT = c"pmix.log.stdout",
        PMIX_MAPBY = c"pmix.mapby",
        PMIX_MAX_PROCS = c"pmix.max.size",
        PMIX_NODEID = c"pmix.nodeid",
        PMIX_NODE_LIST = c"pmix.nlist",
        PMIX_NODE_MAP = c"pmix.nmap",
        PMIX_NODE_RANK = c"pmix.nrank",
        PMIX_NODE_SIZE = c"pmix.node.size",
        PMIX_NSDIR = c"pmix.nsdir",
        PMIX_NUM_NODES = c"pmix.num.nodes",
        PMIX_PACKAGE_RANK = c"pmix.pkgrank",
        PMIX_PARENT_ID = c"pmix.parent",
        PMIX_PERSISTENCE = c"pmix.persist",
        PMIX_PPR = c"pmix.ppr",
        PMIX_PROCID = c"pmix.procid",
        PMIX_PROC_MAP = c"pmix.pmap",
        PMIX_RANK = c"pmix.rank",
        PMIX_SERVER_NSPACE = c"pmix.srv.nspace",
        PMIX_SERVER_RANK = c"pmix.srv.rank",
        PMIX_SERVER_TMPDIR = c"pmix.srvr.tmpdir",
        PMIX_SET_ENVAR = c"pmix.envar.set",
        PMIX_SPAWNED = c"pmix.spawned",
        PMIX_SYSTEM_TMPDIR = c"pmix.sys.tmpdir",
        PMIX_TDIR_RMCLEAN = c"pmix.tdir.rmclean",
        PMIX_TIMEOUT = c"pmix.timeout",
        PMIX_TMPDIR = c"pmix.tmpdir",
        PMIX_UNIV_SIZE = c"pmix.univ.size",
        PMIX_WAIT = c"pmix.wait",
        PMIX_WDIR = c"pmix.wdir",
    }
}

// Keys that not every version's headers have.
pub const GROUP_INFO: &CStr = c"pmix.grp.info";
pub const GROUP_INFO_ARRAY: &CStr = c"pmix.grp.infoarray";
pub const GROUP_ENDPOINTS: &CStr = c"pmix.grp.endpt";
pub const HWLOC_ADDRESS: &CStr = c"pmix.hwlocaddr";
pub const HWLOC_FILE: &CStr = c"pmix.hwlocfile";
pub const HWLOC_SIZE: &CStr = c"pmix.hwlocsize";
pub const PROC_DATA: &CStr = c"pmix.pdata";
pub const NODE_OVERSUBSCRIBED: &CStr = c"pmix.ndosub";
