"""The anatomic region and procedure codes that routing knows, by value (PS3.3 8.3)."""

from dicom_listener.header import CodedEntry
from plugin.database.tables import RoutingDecision

_SNOMED_SCHEMES = {"SCT", "SRT", "SNM3", "99SDM"}

# SNOMED concept IDs, each followed by its legacy SNOMED-RT ID if PS3.16 has one.
_SNOMED_VALUES = {
    RoutingDecision.GASTROSCOPY: (
        "110861005 T-DD163",  # oesophagus, stomach and duodenum
        "69695003 T-57000",  # stomach
        "62834003 T-50110",  # upper gastrointestinal tract
        "66051006",  # pyloric antrum
        "68560004",  # body of stomach
        "76009000",  # oesophagogastroduodenoscopy
        "386831001",  # gastroscopy
    ),
    # A gastroscopy may be filed under any of these.
    RoutingDecision.UNSTATED: (
        "32849002 T-56000",  # oesophagus
        "38848004 T-58200",  # duodenum
        "818981001",  # abdomen
        "818987002",  # intra-abdominopelvic
        "27947004 T-D4200",  # epigastric region
        "38266002 T-D0010",  # entire body
        "261665006 R-41198",  # unknown
        "423827005",  # endoscopy
    ),
    # The rest of CID 4040 (Endoscopy Anatomic Region), the parts of the colon, and procedures.
    RoutingDecision.OTHER_ORGAN: (
        "110612005 T-59490",  # anus, rectum and sigmoid colon
        "28273000 T-60610",  # bile duct
        "34707002 T-60600",  # biliary tract
        "89837001 T-74000",  # bladder
        "110837003 T-DD123",  # bladder and urethra
        "955009 T-26000",  # bronchus
        "71252005 T-83200",  # cervix
        "79741001 T-64500",  # common bile duct
        "84301002 T-AB200",  # external auditory canal
        "28231008 T-63000",  # gallbladder
        "26893007 T-D7000",  # inguinal region
        "816989007",  # intra-pelvic
        "43799004 T-D3200",  # intra-thoracic
        "39352004 T-15001",  # joint
        "64033007 T-71000",  # kidney
        "72696002 T-D9200",  # knee
        "14742008 T-59000",  # large intestine
        "4596009 T-24100",  # larynx
        "91747007 T-40230",  # lumen of blood vessel
        "72410000 T-D3300",  # mediastinum
        "360955006 T-2300C",  # nasopharynx
        "69930009 T-65010",  # pancreatic duct
        "110621006 T-65600",  # pancreatic duct and bile duct systems
        "2095001 T-22000",  # paranasal sinus
        "54066008 T-55000",  # pharynx
        "312535008 T-20101",  # pharynx and larynx
        "34402009 T-59600",  # rectum
        "16982005 T-D2220",  # shoulder
        "60184004 T-59470",  # sigmoid colon
        "421060004 T-D04FF",  # spine
        "110726009 T-DD006",  # trachea and bronchus
        "431491007 T-7000B",  # upper urinary tract
        "87953007 T-73000",  # ureter
        "110639002 T-88920",  # uterus and fallopian tubes
        "71854001 T-59300",  # colon
        "32713005 T-59100",  # caecum
        "9040008 T-59420",  # ascending colon
        "485005 T-59440",  # transverse colon
        "32622004 T-59460",  # descending colon
        "34516001 T-58600",  # ileum
        "73761001",  # colonoscopy
        "44441009",  # flexible sigmoidoscopy
        "10847001",  # bronchoscopy
        "73632009",  # laparoscopy
    ),
}
_DECISIONS_BY_VALUE = {
    value: decision
    for decision, entries in _SNOMED_VALUES.items()
    for entry in entries
    for value in entry.split()
}


def find_code_decision(code: CodedEntry) -> RoutingDecision | None:
    """Return what the code's value states about the procedure, or None if the code is unknown."""
    is_snomed = code.scheme.upper() in _SNOMED_SCHEMES
    return _DECISIONS_BY_VALUE.get(code.value.upper()) if is_snomed else None
