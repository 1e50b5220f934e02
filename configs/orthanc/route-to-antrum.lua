-- Forwards endoscopy images to the modality "antrum". Antrum decides which are gastroscopies.
-- Orthanc does not try again if Antrum is down; `antrum backfill --send` fetches what was missed.

local IMAGE_CLASSES = {
  ['1.2.840.10008.5.1.4.1.1.77.1.1'] = true,   -- VL Endoscopic
  ['1.2.840.10008.5.1.4.1.1.77.1.1.1'] = true, -- Video Endoscopic
  ['1.2.840.10008.5.1.4.1.1.77.1.4'] = true,   -- VL Photographic
  ['1.2.840.10008.5.1.4.1.1.77.1.4.1'] = true, -- Video Photographic
  ['1.2.840.10008.5.1.4.1.1.7'] = true,        -- Secondary Capture
  ['1.2.840.10008.5.1.4.1.1.7.4'] = true,      -- Multi-frame True Color Secondary Capture
}
local MODALITIES = { ES = true, OT = true, XC = true, SC = true, [''] = true }

function OnStoredInstance(instanceId, tags, metadata, origin)
  -- Antrum's summary sheet is a Secondary Capture too, and must not go back to it.
  if tags['Manufacturer'] ~= 'Antrum'
      and IMAGE_CLASSES[tags['SOPClassUID'] or '']
      and MODALITIES[tags['Modality'] or ''] then
    SendToModality(instanceId, 'antrum')
  end
end
