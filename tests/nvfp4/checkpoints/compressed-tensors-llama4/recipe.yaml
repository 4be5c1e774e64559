default_stage:
  default_modifiers:
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*router']
      scheme: NVFP4
      bypass_divisibility_checks: false
      requires_calibration_data: true
